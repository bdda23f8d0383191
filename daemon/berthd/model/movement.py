"""Movements."""

from typing import Any

from berthd.model.kinds import Kind

MOVE_KINDS: tuple[Kind[Any], ...] = ()
