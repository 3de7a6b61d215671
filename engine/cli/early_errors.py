"""Reporting a mistake in a config before the seconds that torch takes to import."""

import os
import sys
import time
from argparse import Namespace

from ...models.errors import InputError
from ..config import check_early
from ..printable import printable_lines


def has_early_error(options: Namespace) -> bool:
    """Prints the first mistake in the options' config, once on each node, and returns whether there is one."""
    try:
        is_whole = options.command in ("train", "data", "verify")
        check_early(getattr(options, "config", None), getattr(options, "set", []), is_whole)
    except InputError as error:
        if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
            print(printable_lines(f"error: {error}"), file=sys.stderr, flush=True)
        else:
            time.sleep(1)  # torchrun ends all ranks once one exits, and the first may still be writing
        return True
    return False
