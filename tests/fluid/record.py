"""Record a family of cases. Run it with a Python 3.7 that has paddlepaddle 1.8.5."""

import argparse
import re
import sys
import traceback

import harness
import numpy as np
import paddle.fluid as fluid


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family")
    parser.add_argument("-k", default="", help="only cases whose name matches this pattern")
    args = parser.parse_args()
    cases, failed = harness.cases(args.family), 0
    results = {name: each for name, each in harness.recorded(args.family).items() if name in cases}
    for name, case in cases.items():
        if re.search(args.k, name):
            try:
                results[name] = harness.evaluate(fluid, args.family + "/" + name, case)
            except Exception:
                failed += 1
                print("FAIL", name, " ".join(traceback.format_exc().split())[-400:])
    for name, each in results.items():
        each[harness.SEED] = harness.seed_of(args.family + "/" + name)
    arrays = {name + ":" + key: x for name, each in results.items() for key, x in each.items()}
    np.savez_compressed(str(harness.ROOT / "expected" / (args.family + ".npz")), **arrays)
    print(len(results), "recorded,", failed, "failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
