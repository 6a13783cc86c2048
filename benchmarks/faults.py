"""Kills a run with SIGKILL at random points and resumes it: `python -m benchmarks.faults`.

It fails unless the final weights are bit-identical to those of an uninterrupted run.
"""

import argparse
import json
import tempfile
from pathlib import Path

from tests.faults.kills import survive_kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="number of kills")
    parser.add_argument("--ranks", type=int, default=1, help="number of training processes")
    parser.add_argument("--seed", type=int, default=0, help="random seed for the kills")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(survive_kills(Path(folder), **vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
