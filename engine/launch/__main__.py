"""What launch.sh runs."""

import sys

from .importing import importing_torch

if __name__ == "__main__":
    with importing_torch():
        from .launcher import launch

    sys.exit(launch(sys.argv[1:]))
