"""Cutting the logs back to the step at which a run resumes, so that no curve doubles back."""

import json
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ...models.atomic import replacing


def rewind_metrics(path: Path, step: int) -> None:
    if not path.exists():
        return
    with path.open("r+b") as file:
        kept = 0
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError):
                break
            kept += len(line)
        file.truncate(kept)


def rewind_events(folder: Path, step: int) -> None:
    """TensorBoard hides overtaken events by itself, but other readers of its files do not."""
    for path in sorted(folder.glob("events.out.tfevents.*")):
        records = list(RawEventFileLoader(str(path)).Load())
        kept = [record for record in records if Event.FromString(record).step <= step]
        if not step:
            path.unlink()
        elif len(kept) < len(records):
            with replacing(path) as partial, partial.open("wb") as file:
                writer = RecordWriter(file)
                for record in kept:
                    writer.write(record)
