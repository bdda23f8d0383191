"""Formats the daemon's log on stderr: for a person, for the journal, or as JSON. No message can forge a line."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from berthd.model.formats.errors import printable

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")

_MAX_LINE_CHARACTERS = 4000
_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3, logging.CRITICAL: 2}


def _time_of(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _clipped(text: str) -> str:
    return text if len(text) <= _MAX_LINE_CHARACTERS else text[:_MAX_LINE_CHARACTERS] + "..."


class TextFormatter(logging.Formatter):
    def __init__(self, for_journal: bool) -> None:
        super().__init__()
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        lines = [record.getMessage()]
        if record.exc_info:
            lines += [f"    {line}" for line in self.formatException(record.exc_info).split("\n")]
        if self._for_journal:  # which adds the time, and takes a priority from the start of each line
            lines = [f"<{_SYSLOG_PRIORITIES.get(record.levelno, 6)}>{line}" for line in lines]
        else:
            lines[0] = f"{_time_of(record)} {record.levelname} {lines[0]}"
        return "\n".join(printable(_clipped(line)) for line in lines)


class JsonFormatter(logging.Formatter):
    """Writes one JSON object for each record.

    python-json-logger would need a subclass as long as this one to keep the documented keys, and takes 35 ms to load.
    """

    def __init__(self, for_journal: bool = False) -> None:
        super().__init__()
        self._for_journal = for_journal

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time_of(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _clipped(record.getMessage()),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        priority = f"<{_SYSLOG_PRIORITIES.get(record.levelno, 6)}>" if self._for_journal else ""
        return priority + json.dumps(entry)


def _stderr_is_the_journal() -> bool:
    """Return whether stderr goes to systemd's journal. Processes whose output goes elsewhere inherit the variable."""
    try:
        stream = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def start_logging(form: str, level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter((JsonFormatter if form == "json" else TextFormatter)(_stderr_is_the_journal()))
    # Libraries stay at warnings, since what they say below that can quote requests and credentials.
    logging.basicConfig(level=max(logging.WARNING, logging.getLevelNamesMapping()[level.upper()]), handlers=[handler])
    logging.getLogger("berthd").setLevel(level.upper())
    logging.captureWarnings(True)
