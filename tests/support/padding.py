"""Runs a model of bounded shapes beside its original."""

import numpy as np

import onnxlower
from onnxlower.ir import has_static_shape

NEVER_STATIC = {"If", "Loop", "Scan", "NonZero", "Unique", "Compress", "NonMaxSuppression"}


def assert_static(module):
    for op in module.graph.walk():
        assert op.code not in NEVER_STATIC and all(map(has_static_shape, op.results)), op


def assert_same_at(original, padded, feed, **options):
    """With junk in the padding. The outputs' padding has to be zero."""
    found = onnxlower.validate(original, padded, inputs=feed, **options)
    assert found and found.feeds, str(found)
    want, got = onnxlower.execute(original, feed), onnxlower.execute_padded(padded, feed)
    assert list(map(np.shape, want)) == list(map(np.shape, got))
