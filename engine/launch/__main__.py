"""The entry point of launch.sh."""

import sys

from .torch_import import importing_torch

if __name__ == "__main__":
    with importing_torch():
        from .launcher import launch

    sys.exit(launch(sys.argv[1:]))
