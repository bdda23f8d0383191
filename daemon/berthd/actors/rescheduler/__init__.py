"""The rescheduler actor, which runs one policy at a time when a trigger asks for it, and carries out the plan."""
