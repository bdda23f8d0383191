"""The rescheduler: runs one policy at a time when a trigger asks for it, and carries out the plan."""

from berthd.actors.rescheduler.actor import RESCHEDULER, Requested, run_rescheduler
from berthd.actors.rescheduler.readings import add_readings
from berthd.actors.rescheduler.runs import QUEUED, RUNS, Run, why_not_moved

__all__ = ["QUEUED", "RESCHEDULER", "RUNS", "Requested", "Run", "add_readings", "run_rescheduler", "why_not_moved"]
