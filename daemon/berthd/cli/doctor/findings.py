"""What `berthd doctor` finds."""

from collections.abc import Iterable
from enum import Enum

from berthd.model.replies import Answer

INSTALL = "helm install berthd config/chart -n berthd --create-namespace"
UPGRADE = "upgrade the Helm release, or apply {} again"


class Severity(Enum):
    ERROR = "error"
    """berthd does not work, or not as its policy says."""
    WARNING = "warning"
    NOTE = "note"
    SKIPPED = "skipped"
    """The check could not be made."""


class Finding(Answer, frozen=True):
    check: str
    severity: Severity
    problem: str
    advice: str
    subjects: tuple[str, ...] = ()
    """The nodes, rights or settings that it is about."""


class Diagnosis(Answer, frozen=True):
    findings: list[Finding]
    passed: list[str]
    """The checks that were made and found no fault."""


def listing(check: str, severity: Severity, problem: str, advice: str, subjects: Iterable[str]) -> list[Finding]:
    """Return one finding about these subjects, or none if there are none."""
    ordered = tuple(sorted(set(subjects)))
    return [Finding(check, severity, problem, advice, ordered)] if ordered else []
