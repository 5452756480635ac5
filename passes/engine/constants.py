"""Gives equal constants one value, so that ops which read them can be merged."""

from __future__ import annotations

from collections.abc import Hashable

from onnxlower.ir import INT64, Tensor, TensorType, Value, static

# Weights that start alike but differ are rare. Many of them must not cost their number squared.
_MAX_COMPARED = 4

# An op's kind, attributes, operands and number of results.
Fold = tuple[Hashable, Hashable, tuple[Value | None, ...], int]


class Constants:
    def __init__(self, outer: Constants | None = None) -> None:
        self._outer = outer  # it is asked first, and never added to
        self._alike: dict[Hashable, list[Value]] = {}
        self._first: dict[Value, Value] = {}
        self.folded: dict[Fold, list[Value]] = {}  # the results of ops on constants

    def canonical(self, constant: Value) -> Value:
        """The first constant seen with the same bits."""
        found = self._first.get(constant) or (self._outer or self)._first.get(constant)
        if found is None:
            found = self._first[constant] = self.interned(constant)
        return found

    def interned(self, new: Value) -> Value:
        """The same for a constant that was just made. A copy is not kept: a search may make one table many times."""
        assert new.tensor is not None
        fingerprint = (new.type, new.content) if new.content else new.tensor.fingerprint()
        found = (self._outer and self._outer._equal(new, fingerprint)) or self._equal(new, fingerprint)
        if found is None:
            found = self._first[new] = new
            self._alike.setdefault(fingerprint, []).append(new)
        return found

    def with_content(self, value: Value) -> Value:
        """The constant that a value equals, if inference has worked out all its elements."""
        key = (value.type, value.content)
        if alike := self._alike.get(key) or (self._outer and self._outer._alike.get(key)):
            return alike[0]
        tensor = Tensor.of(value.content, value.dtype).reshaped(static(value.shape))
        return self.interned(Value.constant(tensor, value.name, value.notes))

    def vector(self, items: tuple[int, ...]) -> Value:
        """An int64 vector. The same few shapes and axes are asked for again and again."""
        key = ((INT64, (len(items),)), items)  # equal to the fingerprint, and quicker to make
        if alike := self._alike.get(key) or (self._outer and self._outer._alike.get(key)):
            return alike[0]
        return self.with_content(Value("const", TensorType(INT64, (len(items),)), None, items))

    def _equal(self, constant: Value, fingerprint: Hashable) -> Value | None:
        for other in self._alike.get(fingerprint, ())[:_MAX_COMPARED]:
            if constant.content or (
                other.tensor and constant.tensor and other.tensor.same_bits(constant.tensor)
            ):
                return other
        return None

    def results_of(self, key: Fold) -> list[Value] | None:
        return self.folded.get(key) or (self._outer.folded.get(key) if self._outer else None)

    def adopt(self, inner: Constants, kept: set[Value]) -> None:
        """Take over those of the inner constants that are now part of the graph."""
        for fingerprint, alike in inner._alike.items():
            for value in filter(kept.__contains__, alike):
                self._alike.setdefault(fingerprint, []).append(value)
                self._first[value] = value
        # Large results are not compared, so a chain of folds is found again only by each of its steps.
        needed = set(kept)
        for key, results in reversed(inner.folded.items()):
            if needed.issuperset(results):
                self.folded[key] = results
                needed.update(filter(None, key[2]))
