"""Decisions: pure functions of a session, with no I/O and no clock."""
