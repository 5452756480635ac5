"""The two ways in which onnxlower says no."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from .quoting import flag


class InputError(ValueError):
    """A model, target file or option that cannot be used. The message names the cause."""


class Notice(UserWarning):
    """Something that the user has to know, though the work goes on. The command line prints it."""


class Declined(Exception):
    """A rewrite does not apply. `hint` says what the user could do about it."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.reason = reason
        self.hint = hint


class NeedsOpset(Declined):
    """A rewrite needs an op, attribute or dtype that the model's opset lacks."""


class Unbounded(Declined):
    """Some sizes have no bound, or one that is too large. `proved` has that by the name that `--bound` takes."""

    def __init__(self, proved: Mapping[str, float]) -> None:
        sizes = (
            f"{name} has no bound" if high > 2**31 else f"{name} may reach {high}, which is too much work"
            for name, high in proved.items()
        )
        super().__init__(
            "; ".join(sizes), "give " + " ".join(flag("--bound", f"{name}=N") for name in proved)
        )
        self.names = list(proved)


def unknown_name(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest known one or else the whole list."""
    names = sorted(known)
    by_lower = {each.lower(): each for each in names}
    if close := get_close_matches(name.lower(), by_lower, n=1):
        return InputError(f"unknown {what} {name!r}; did you mean {by_lower[close[0]]!r}?")
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    return InputError(f"unknown {what} {name!r}; known: {listed or 'none'}")


class NotText(InputError):
    """A string field is not UTF-8."""


def require_text(*names: object) -> None:
    """protobuf hands over a string field as bytes if it is damaged."""
    for name in names:
        if not isinstance(name, str):
            raise NotText(f"the name {name!r} is not UTF-8 text")


class Misspelt(NeedsOpset):
    """A rewrite asks for an op or attribute that no opset has."""


NONSENSE = "its attributes or sizes make no sense"  # why a rule declines if an invalid op has tripped it


class IllTyped(Declined, InputError):
    """An op cannot run on its operands in any opset. A rule that makes one has declined."""


def require(condition: object, reason: str) -> None:
    """Decline unless the condition holds."""
    if not condition:
        raise Declined(reason)


def expect(condition: object, reason: str) -> None:
    """An op is ill-typed unless the condition holds."""
    if not condition:
        raise IllTyped(reason)
