"""The fuzzer's targets accept their seeds, so that `scripts/fuzz` starts inside each parser."""

import pytest

from scripts.fuzzing.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_is_valid(name):
    read, seeds = TARGETS[name]
    assert seeds
    for seed in seeds:
        read(seed)
