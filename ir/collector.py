"""Control of Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_AGEING = 20_000  # new objects


@contextmanager
def collector_paused() -> Iterator[None]:
    """The IR has no cycles, and scanning it for them costs more than building it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Counting the frozen objects walks them all, so it is left out after small jobs.
            if gc.get_count()[0] > _WORTH_AGEING and not gc.get_freeze_count():
                gc.freeze()  # this makes all objects old, or the next allocation would scan them
                gc.unfreeze()
            gc.enable()
