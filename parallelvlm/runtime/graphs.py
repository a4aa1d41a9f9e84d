"""CUDA graphs. A decode pass is hundreds of short kernels, and launching them one by one takes longer than they do."""

import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from parallelvlm.errors import first_line

ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64)
POOLED_STREAMS = 32  # PyTorch hands out this many of a priority, in turn
_CAPTURING = threading.Lock()  # starting a capture waits for the whole device, which would break another
_STREAMS: "WeakKeyDictionary[Replay, torch.cuda.Stream]" = WeakKeyDictionary()


def padded_rows(rows: int) -> int:
    return next(count for count in ROW_COUNTS if count >= rows)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("PARALLELVLM_EAGER", "0") in ("", "0")


def _own_stream(owner: "Replay", device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream. Graphs that shared one could not overlap, or outlive one another."""
    with _CAPTURING:
        candidates = [torch.cuda.Stream(device, priority=-1) for _ in range(POOLED_STREAMS)]  # no drafter's pool
        stream = next((each for each in candidates if each not in _STREAMS.values()), None)
        owner.capture &= stream is not None
        return _STREAMS.setdefault(owner, stream or candidates[0])


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting an old graph would break the capture of a new one."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CaptureWatch:
    """Tells whether any pass has had its first run since this was made. That run compiles and captures a graph.

    A timing that includes one says nothing of later passes. Any thread's counts, since a capture stops the device.
    """

    _latest = object()

    def __init__(self) -> None:
        self._known = CaptureWatch._latest

    @property
    def saw_capture(self) -> bool:
        return self._known is not CaptureWatch._latest

    @staticmethod
    def note_capture() -> None:
        CaptureWatch._latest = object()


@dataclass
class Buffers:
    inputs: list[Tensor]
    outputs: Sequence[Tensor] = ()
    graph: torch.cuda.CUDAGraph | None = None


class Replay:
    """Runs `function` on fixed buffers, a set for each shape of inputs: as a graph if `capture` is set, else eagerly.

    The function must never wait for the device, and running it twice must do no more than running it once.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], device: torch.device, capture: bool) -> None:
        self._function, self._device, self.capture = function, device, capture
        self._buffers: dict[tuple[torch.Size, ...], Buffers] = {}
        self._lock = threading.Lock()
        if device.type == "cuda":
            self._stream = _own_stream(self, device)
            self._pool, self._free = torch.cuda.graph_pool_handle(), torch.cuda.Event()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        with (
            self._turn(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._device.type, enabled=False),
        ):
            shapes = tuple(given.shape for given in inputs)
            if is_new := shapes not in self._buffers:
                self._buffers[shapes] = Buffers([given.new_empty(given.shape, device=self._device) for given in inputs])
            buffers = self._buffers[shapes]
            for buffer, given in zip(buffers.inputs, inputs, strict=True):
                buffer.copy_(given, non_blocking=True)
            outputs = self._run(buffers)
            if is_new:
                CaptureWatch.note_capture()
            return outputs

    def _run(self, buffers: Buffers) -> Sequence[Tensor]:
        if not self.capture:
            return self._function(*buffers.inputs)
        if buffers.graph is None:
            return self._first_run(buffers)
        buffers.graph.replay()
        return [output.clone() for output in buffers.outputs]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The buffers serve one thread at a time, and one stream."""
        with self._lock:
            if self._device.type != "cuda":
                yield
                return
            with torch.cuda.device(self._device):
                self._free.wait()
                try:
                    yield
                finally:
                    self._free.record()

    def _first_run(self, buffers: Buffers) -> Sequence[Tensor]:
        """Runs eagerly, which also compiles, and keeps a graph only if it gives the same."""
        eager = self._function(*buffers.inputs)
        try:
            graph, outputs = self._record(buffers.inputs)
            graph.replay()
            torch.testing.assert_close(list(outputs), list(eager), rtol=0.05, atol=0.05, equal_nan=True)
            buffers.graph, buffers.outputs = graph, outputs
        except Exception as error:  # each library under the function has errors of its own
            self.capture = False
            problem = f"a CUDA graph could not be captured ({first_line(error)})"
            warnings.warn(f"{problem}; running eagerly, which is slower", RuntimeWarning, stacklevel=2)
            return self._function(*buffers.inputs)  # over whatever a faulty graph wrote to a cache
        return eager

    def _record(self, inputs: Sequence[Tensor]) -> tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with _CAPTURING, _no_collection(), torch.cuda.stream(self._stream):
            self._function(*inputs)  # libraries set themselves up for each new stream
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph, outputs
