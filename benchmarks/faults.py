"""The tests' SIGKILLs, many more of them: `python -m benchmarks.faults`. It fails unless the result is bit-equal."""

import argparse
import json
import tempfile
from pathlib import Path

from tests.faults.kills import survive_kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(survive_kills(Path(folder), **vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
