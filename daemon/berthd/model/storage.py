"""Claims, volumes and what limits them."""

from typing import Any

from berthd.model.kinds import Kind

STORAGE_KINDS: tuple[Kind[Any], ...] = ()
