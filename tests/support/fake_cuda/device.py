"""The Python side of the preloaded library, and what it has found."""

import ctypes
import sys
import sysconfig
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

HOST = -1  # in the place of a stream
_NOT_CALLERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent), "<")
_WaitCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_ReplayCallback = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_long)


class Device:
    def __init__(self):
        self._library = ctypes.PyDLL("libcuda.so.1")
        pointer = ctypes.c_void_p
        self._library.fake_touch.argtypes = [ctypes.c_long, pointer, ctypes.c_size_t, ctypes.c_int, ctypes.c_char_p]
        self._library.fake_tick.argtypes = [pointer]
        self._library.fake_take_races.restype = ctypes.c_char_p
        self._library.fake_is_capturing.argtypes = [ctypes.c_long]
        self._library.fake_record.argtypes = [_ReplayCallback, ctypes.c_long]
        self._recorded = []
        self._replay_callback = _ReplayCallback(self._replay)
        self.races = Counter()
        self.attention_kernels = Counter()

    @property
    def launches(self):
        return self._library.fake_launches()

    def tick(self, stream):
        """Queues one operation on the stream."""
        self._library.fake_tick(stream)

    def touch(self, stream, tensor, writes, operator):
        """Records that the stream's latest operation, or the `HOST`, reads or writes the tensor."""
        self._library.fake_touch(stream, tensor.data_ptr(), bytes_spanned(tensor), writes, operator.encode())

    def is_capturing(self, stream):
        return bool(self._library.fake_is_capturing(stream))

    def record(self, operation):
        """Adds a function to the graph that is being captured."""
        self._library.fake_record(self._replay_callback, len(self._recorded))
        self._recorded.append(operation)

    def _replay(self, number):
        try:
            self._recorded[number]()
        except Exception:  # it cannot pass through the library, which makes the launch fail
            traceback.print_exc()
            return False
        return True

    def collect_races(self):
        """Moves the library's new findings into `races`, each with the line that is running."""
        for line in self._library.fake_take_races().decode().splitlines():
            self.races[f"{line}, at {_callers(3)}"] += 1

    def announce_communicator(self, name, ranks, own_rank):
        """Tells NCCL's stand-in who belongs to the next communicator, which NCCL would learn from the peers."""
        label = f"{name}:{','.join(map(str, ranks))}"
        self._library.fake_next_communicator(len(ranks), ranks.index(own_rank), label.encode())

    def log_nccl_to(self, path):
        self._library.fake_log_nccl_to(bytes(path))

    @contextmanager
    def dry_run(self):
        """Within it, this thread's copies move no values."""
        self._library.fake_set_dry_run(1)
        try:
            yield
        finally:
            self._library.fake_set_dry_run(0)

    @contextmanager
    def counting_waits(self):
        """Yields a Counter of the places at which the host waits for the device."""
        waits = Counter()
        callback = _WaitCallback(lambda how: waits.update([f"{how.decode()} at {_callers(2)}"]))
        self._library.fake_on_wait(callback)
        try:
            yield waits
        finally:
            self._library.fake_on_wait(None)


def bytes_spanned(tensor):
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _callers(depth):
    """Names the innermost frames outside the libraries and the simulator."""
    frames = []
    frame = sys._getframe(1)
    while frame is not None and len(frames) < depth:
        name = frame.f_code.co_filename
        if not name.startswith(_NOT_CALLERS):
            frames.append(f"{'/'.join(Path(name).parts[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(frames) or "no frame of ours, as in the backward pass"
