"""Which rules the generator makes fire: python benchmarks/rule_coverage.py [CASES]"""

import sys
from collections import Counter

import onnxlower
from onnxlower.passes import ALL_RULES
from onnxlower.testing import generate

TARGETS = ("dla", "dla-orin", "qnn", "ascend-910b", "ascend-950", "mlx", "onnxruntime")
PIPELINES = (
    "simplify,lower-rank{max=3},promote-casts,lower-booleans",
    "lower-booleans,strip-qdq16,fold-dequantize,lower-rank",
)

if __name__ == "__main__":
    fired: Counter[str] = Counter()
    for seed in range(int(sys.argv[1]) if len(sys.argv) > 1 else 1500):
        module = generate(seed).module
        results = [onnxlower.lower(module, target) for target in TARGETS]
        for result in results + [onnxlower.run(module, passes) for passes in PIPELINES]:
            for record in result.report.passes:
                fired.update(record["fired"])
    silent = [each.name for each in ALL_RULES if not fired[each.name]]
    print(
        f"{len(ALL_RULES.rules) - len(silent)} of {len(ALL_RULES.rules)} rules fired; not: {', '.join(silent)}"
    )
