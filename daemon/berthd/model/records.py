"""Keeps the text of an Event or a condition within its limit."""

MAX_NOTE_BYTES = 1024


def cut_note(text: str) -> str:
    """Shorten a message to the byte limit that Kubernetes and YuniKorn share."""
    encoded = text.encode(errors="replace")
    return text if len(encoded) <= MAX_NOTE_BYTES else encoded[: MAX_NOTE_BYTES - 3].decode(errors="ignore") + "..."
