"""`check_rule` on every built-in rule, for longer than the tests: rules.py [--count N] [--seed N] [RULE...]"""

import argparse
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import onnxlower  # noqa: F401  (before the folder of the same name in tests is on the path)

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/support"))

from rule_cases import BY_NAME, keeps_results


def checked(name, count, seed):
    try:
        return keeps_results(name, count, seed)
    except AssertionError as error:
        return f"FAILED {error}"
    except Exception:
        return f"FAILED {name} crashed\n{traceback.format_exc(-3)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", default=list(BY_NAME))
    parser.add_argument("--count", type=int, default=100, help="instances on which each rule has to fire")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    passed = []
    with ProcessPoolExecutor() as pool:
        for found in pool.map(partial(checked, count=arguments.count, seed=arguments.seed), arguments.rules):
            print(found, flush=True)
            passed += [] if isinstance(found, str) else [found]
    models, values = sum(each.compared for each in passed), sum(each.swept for each in passed)
    print(
        f"{len(passed)} of {len(arguments.rules)} rules hold, on {models:,} models and {values:,} swept values"
    )
    return int(len(passed) < len(arguments.rules))


if __name__ == "__main__":
    sys.exit(main())
