"""Control of Python's cyclic garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """The IR has no cycles, and scanning it for them costs more than building it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if (
                not gc.get_freeze_count()
            ):  # this makes all objects old, or the next allocation would scan them
                gc.freeze()
                gc.unfreeze()
            gc.enable()
