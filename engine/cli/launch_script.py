"""What launch.sh runs."""

import sys

from .interrupts import quiet_interrupts

if __name__ == "__main__":
    with quiet_interrupts():
        from .launcher import launch

    sys.exit(launch(sys.argv[1:]))
