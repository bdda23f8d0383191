"""Works out batch capacity, which is what services leave idle on a node, by Koordinator's formula."""

from berthd.decide.batch.calculator import Degraded, Figures, ZoneFigures, figures
from berthd.decide.batch.sync import is_ours, with_figures
from berthd.decide.batch.wording import describe_degraded, itemize

__all__ = [
    "Degraded",
    "Figures",
    "ZoneFigures",
    "describe_degraded",
    "figures",
    "is_ours",
    "itemize",
    "with_figures",
]
