"""Defines `[scheduler]` and `[events]`."""

from typing import Annotated, Literal

from berthd.model.policy.base import Section, doc


class SchedulerSection(Section, frozen=True):
    """Which pods berthd places, and which node it prefers."""

    names: Annotated[tuple[str, ...], doc("The values of `spec.schedulerName` that berthd serves.")] = ("berthd",)
    strategy: Annotated[
        Literal["spread", "pack", "least-fragmentation"],
        doc(
            "Prefer the emptiest node that fits (`spread`), the fullest (`pack`), or the node and GPU that leave most "
            "GPU usable for typical pods (`least-fragmentation`)."
        ),
    ] = "spread"
    default_spread: Annotated[
        bool, doc("Spread a workload's pods over nodes and zones when they have no spread constraints of their own.")
    ] = True


class EventsSection(Section, frozen=True):
    """The record of what berthd did."""

    tracking: Annotated[
        bool,
        doc("Keep records for `/ws/v1/events`. Kubernetes Events are written either way, except those of records."),
    ] = True
    ring_capacity: Annotated[int, doc("How many records are kept.", ge=1, le=10_000_000)] = 100_000
