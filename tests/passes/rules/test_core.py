"""Each family of core operators can be had from any one of its members."""

import pytest
from small_targets import faults, lacking

# Each row is a family, and the members that suffice for it, each by itself.
FAMILIES = {
    "Max Min Relu Abs Clip Where": "Max Min Relu Abs Clip Where",
    "Less Greater LessOrEqual GreaterOrEqual Equal": "Less Greater LessOrEqual GreaterOrEqual Equal",
    "And Or Xor Not": "And Or Xor Not",
    "Sub Neg": "Sub Neg",
    "Div Reciprocal Pow Sqrt Exp Log": "Div Reciprocal Pow Sqrt Exp Log",
    "Sin Cos": "Sin Cos",
    "Floor Ceil Round": "Floor Ceil Round",
    "ReduceSum ReduceMean ReduceMax ReduceMin MaxPool AveragePool GlobalMaxPool GlobalAveragePool": (
        "ReduceSum ReduceMean ReduceMax ReduceMin MaxPool AveragePool"
    ),
    "MatMul Gemm Conv Einsum": "MatMul Gemm Conv Einsum",
    "Expand Tile Concat Pad Slice Split": "Expand Tile Concat Pad Slice Split",
    "Gather GatherElements GatherND": "Gather GatherElements GatherND",
}


@pytest.mark.parametrize(
    ("family", "member"), [(f, m) for f, members in FAMILIES.items() for m in members.split()]
)
def test_one_member_gives_the_whole_family(family, member):
    for code in set(family.split()) - {member}:
        found, lowered = faults(code, lacking(family, member), 3, assume=["no-signed-zeros"])
        assert lowered and not found, found[:1]
