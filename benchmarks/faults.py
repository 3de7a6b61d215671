"""One run meets seeded faults of nine kinds, on changing grids: python -m benchmarks.faults

The run must end with the losses of one that was never interrupted, and with no sample lost or repeated.
"""

import argparse
import json
import tempfile
from pathlib import Path

from tests.support.faults import survive

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(survive(Path(scratch), options.faults, options.seed), indent=1))
