"""Reports a failure in one plain message per node, however many ranks meet it."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from ...models.errors import InputError
from ...models.parallel import lost_contact
from ..monitoring import lost_contact_message
from ..printable import printable_lines

_OUT_OF_MEMORY = (
    "out of memory. `vit2d plan --config CONFIG --nproc N` shows what each grid needs. "
    "parallel.memory=saving, train.recompute=true and train.accumulation all lower it."
)


def run_reporting_failure(command: Callable[[], int | None]) -> int:
    """Runs `command`, and returns its exit status. In a job of several ranks, a failure exits the process at once."""
    try:
        status = command() or 0
        if dist.is_initialized():
            dist.destroy_process_group()
        return status
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # the reader of the output, such as `head`, has closed it
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except Exception as error:
        status = 1
        if _is_first_on_this_node():
            print(printable_lines(_message(error)), file=sys.stderr, flush=True)
        else:
            time.sleep(1)  # torchrun ends all ranks once one exits, and the first may still be writing
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        # An orderly exit would wait for collectives and threads that can no longer finish.
        sys.stdout.flush()
        os._exit(status)
    return status


def _message(error: Exception) -> str:
    """Returns one line for an error that the user can act on, and a traceback for any other."""
    if isinstance(error, InputError):
        return f"error: {error}"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return f"error: {_OUT_OF_MEMORY}"
    reason = lost_contact(error)
    if reason:
        return f"error: {lost_contact_message(reason)}"
    if isinstance(error, OSError) and error.strerror:
        filename = f": {error.filename}" if error.filename else ""
        return f"error: {error.strerror}{filename}"
    stack = "".join(traceback.format_exception(error))
    where = f" on rank {os.environ['RANK']}" if "RANK" in os.environ else ""
    return f"{stack}error{where}: {type(error).__name__}: {error}"


def _is_first_on_this_node() -> bool:
    """Returns whether no other rank of this node has reported a failure.

    torchrun gives each rank a folder for errors, within one folder for the attempt. The first rank leaves a file there.
    """
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    try:
        if len(error_file.parents) > 2:
            (error_file.parents[1] / "reported").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
