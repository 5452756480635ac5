"""Operators on strings, and the decoding of images."""

from __future__ import annotations

from ..definition import Trait, define
from ..dims import Shape, unknown
from ..drawing import Draw, Instance
from ..dtypes import INT64, STRING
from ..graph import Op
from .elementwise import broadcast_shape, same_shape


def _normalisers(d: Draw) -> Instance:
    return d.instance(
        d.data(d.one_of((3,), (1, 3))),
        case_change_action=d.option("case_change_action", "LOWER", "UPPER"),
        is_case_sensitive=d.flag(),
        stopwords=d.maybe(["a"]),
        locale="C",
    )


def _counted_shape(op: Op) -> Shape:
    return *op.input.shape[:-1], max(op.attr("ngram_indexes")) + 1


def _vectorisers(d: Draw) -> Instance:
    numbers = d.chance()
    d.dtypes["T"] = INT64 if numbers else STRING
    pool = {"pool_int64s": [1, 2, 1, 2]} if numbers else {"pool_strings": ["a", "7", "a", "7"]}
    return d.instance(
        d.data(d.shape(1, 2, least=2)),
        mode=d.one_of("TF", "IDF", "TFIDF"),
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=d.between(0, 1),
        ngram_counts=[0, 2],
        ngram_indexes=[0, 1, 3],
        weights=d.maybe([1.0, 0.5, 2.0]),
        **pool,
    )


def _images(d: Draw) -> Instance:
    portable_pixmap = b"P6 2 1 255\n" + bytes(d.several(6, 0, 255))
    return d.instance(
        d.fixed(list(portable_pixmap), 0), pixel_format=d.option("pixel_format", "BGR", "Grayscale")
    )


define(
    "StringConcat",
    Trait.EXACT,
    infer=broadcast_shape,
    draw=lambda d: d.instance(d.data([2, 1]), d.data(d.shape(0, 1, 1))),
)
define(
    "RegexFullMatch",
    Trait.EXACT,
    infer=same_shape,
    draw=lambda d: d.instance(d.data(d.shape(least=1)), pattern="[a-z]+"),
)
define(
    "StringNormalizer",
    Trait.EXACT,
    infer=lambda op: (*op.input.shape[:-1], unknown()),
    draw=_normalisers,
    shaped_by=("X",),
)
define(
    "StringSplit",
    Trait.EXACT,
    infer=lambda op: [(*op.input.shape, unknown()), op.input.shape],
    draw=lambda d: d.instance(
        d.data(d.shape(1, 2, least=1)), results=2, delimiter=d.maybe(" "), maxsplit=d.maybe(1)
    ),
    shaped_by=("X",),
)
define("TfIdfVectorizer", infer=_counted_shape, draw=_vectorisers)
define(
    "ImageDecoder",
    Trait.EXACT,
    infer=lambda op: (unknown(), unknown(), 1 if op.attr("pixel_format") == "Grayscale" else 3),
    draw=_images,
    shaped_by=("encoded_stream",),
)
