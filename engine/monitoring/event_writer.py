"""Writes TensorBoard's event file.

`SummaryWriter` is not used, because its thread dies at the first failed write and ends the run with it.
"""

import os
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from .appending import AppendedFile


class EventWriter:
    def __init__(self, folder: Path, step: int) -> None:
        """Starts a new event file, for a run that continues after `step`."""
        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{socket.gethostname()}.{os.getpid()}"
        self.file = AppendedFile(folder / name)
        self._records = RecordWriter(self.file)
        self._add(0, file_version="brain.Event:2")
        if step:  # this event makes a running TensorBoard drop the later steps
            self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, values: dict[str, float], step: int) -> None:
        scalars = [summary.scalar(tag, value).value[0] for tag, value in values.items()]
        self._add(step, summary={"value": scalars})

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add(step, summary=summary.text(tag, text))

    def add_image(self, tag: str, image: np.ndarray, step: int) -> None:
        if self.file.problem is None:  # images are too large to wait in memory
            self._add(step, summary=summary.image(tag, image, dataformats="HWC"))

    def _add(self, step: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
