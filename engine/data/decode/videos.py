"""Reads frames of a video file. They are those that a player shows when it starts from the beginning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from ....models.errors import InputError
from .files import check_size

Choose = Callable[[int, int, int], list[int]]  # gives frames' indices for a video's length, height and width
_LARGEST_VIDEO = 2**31  # bytes; its packets are held in memory
_MOST_PIXELS_HELD = 2**27
_LARGEST_PLACEHOLDER = 8  # bytes of a packet that may give no frame, as DivX and XviD write them


def read_frames(file: IO[bytes], choose: Choose, max_pixels: int) -> np.ndarray:
    """Returns the chosen frames, upright, as bytes [frames, height, width, 3]."""
    if file.seek(0, 2) > _LARGEST_VIDEO:
        raise ValueError("it is larger than the limit of 2 GiB. Cut it into clips")
    frames = _from_a_key_frame(file, choose, max_pixels) or _from_the_start(file, choose)
    return np.stack([np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)) for frame in frames])


def _from_a_key_frame(file: IO[bytes], choose: Choose, max_pixels: int) -> list[Any] | None:
    """Decodes from the last key frame before the clip. Returns None if the time stamps cannot be trusted."""
    with _opened(file) as (container, stream):
        check_size(stream.height, stream.width, max_pixels)
        packets = [packet for packet in container.demux(stream) if packet.size]
        times = [packet.pts for packet in packets if not packet.is_discard]
        records_order = container.format.name.startswith(("mov", "matroska"))
        if not times or None in times or len(set(times)) < len(times):
            return None
        has_placeholders = any(packet.size <= _LARGEST_PLACEHOLDER for packet in packets)
        if not records_order and (stream.has_b_frames or has_placeholders):
            return None
        times.sort()
        wanted = [times[number] for number in choose(len(times), stream.height, stream.width)]
        start = 0
        for index, packet in enumerate(packets):
            if packet.is_keyframe and (packet.pts or 0) <= wanted[0]:
                start = index
        found = {}
        # The final None flushes the decoder.
        decoded = (frame for packet in [*packets[start:], None] for frame in stream.decode(packet))
        for number, frame in enumerate(decoded):
            if frame.pts is None or (start and not number and not frame.key_frame):
                return None
            if frame.pts in wanted:
                found[frame.pts] = frame
            if frame.pts >= wanted[-1]:
                break
        return [found[time] for time in wanted] if len(found) == len(set(wanted)) else None


def _from_the_start(file: IO[bytes], choose: Choose) -> list[Any]:
    """Decodes the whole video to learn its length. If it is too long to hold in memory, it is decoded twice."""
    with _opened(file) as (container, stream):
        held = {}
        length = 0
        for length, frame in enumerate(container.decode(stream), start=1):
            if length * frame.height * frame.width <= _MOST_PIXELS_HELD:
                held[length - 1] = frame
        wanted = choose(length, stream.height, stream.width)
    if wanted[-1] not in held:
        with _opened(file) as (container, stream):
            numbered = zip(range(wanted[-1] + 1), container.decode(stream), strict=False)
            held = {number: frame for number, frame in numbered if number in wanted}
    return [held[number] for number in wanted]


@contextmanager
def _opened(file: IO[bytes]) -> Iterator[tuple[Any, Any]]:
    """Opens a video, and yields PyAV's container and its first video stream."""
    import av

    file.seek(0)
    # A playlist in disguise could otherwise make FFmpeg open other files or addresses.
    options = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,mpegvideo"}
    try:
        with av.open(file, "r", options=options, metadata_errors="replace") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            yield container, container.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None


def require_pyav() -> None:
    try:
        import av  # noqa: F401
    except ImportError:
        raise InputError("video files need PyAV: install vit2d with its 'video' extra") from None
