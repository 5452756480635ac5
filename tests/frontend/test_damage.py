"""Damaged files are refused with a cause, or read as they are. benchmarks/damaged_files.py tries many more."""

import pytest
from damage import fault


@pytest.mark.parametrize("batch", range(8))
def test_damage_gives_no_traceback_and_no_wrong_result(batch, tmp_path):
    seeds = [f"test {batch} {number}" for number in range(40)]
    assert {seed: found for seed in seeds if (found := fault(seed, tmp_path))} == {}
