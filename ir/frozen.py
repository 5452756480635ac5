"""What keeps the IR immutable."""

from dataclasses import fields
from functools import update_wrapper
from typing import Any, NoReturn, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")
Record = TypeVar("Record", bound=type[Any])


def made_often(record: Record) -> Record:
    """For a frozen dataclass with slots. Its own `__init__` looks each slot up by name, and so takes twice as long."""
    names = [each.name for each in fields(record)]
    scope = {f"set_{name}": getattr(record, name).__set__ for name in names}
    body = "; ".join(f"set_{name}(self, {name})" for name in names)
    exec(f"def __init__(self, {', '.join(names)}): {body}", scope)
    scope["__init__"].__defaults__ = record.__init__.__defaults__
    record.__init__ = update_wrapper(scope["__init__"], record.__init__)
    return record


class FrozenMap(dict[Key, Item]):
    """A read-only mapping that pickles, which `types.MappingProxyType` does not."""

    __slots__ = ()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{type(self).__name__} is read-only")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)
