"""Receives a live source on a thread of its own, and connects again when it is lost."""

import logging
import threading

import av

from parallelvlm.errors import VideoError
from parallelvlm.live.decoding import StreamReader
from parallelvlm.live.queue import FrameQueue
from parallelvlm.live.sources import READ_ERRORS, LiveSource
from parallelvlm.options.live import WatchOptions

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 0.5, 15
STEADY_FRAMES = 5  # a connection that gave fewer does not shorten the next wait
REFUSALS = (av.error.HTTPUnauthorizedError, av.error.HTTPForbiddenError, PermissionError)
NO_VIDEO = (av.error.InvalidDataError, av.error.ProtocolNotFoundError, VideoError)

log = logging.getLogger("parallelvlm.live")


class Receiver:
    def __init__(self, source: LiveSource, options: WatchOptions, queue: FrameQueue, stop: threading.Event) -> None:
        self._source, self._queue, self._stop = source, queue, stop
        self._reader = StreamReader(source, options)
        self._frames = 0
        self.problem: str | None = None  # while it is not connected
        self.reconnections = 0

    def run(self) -> None:
        """Returns when the source has ended. It raises a `VideoError` if another try would not help."""
        pause = FIRST_RETRY_SECONDS
        while True:
            before = self._frames
            problem = self._receive()
            if problem is None or self._stop.is_set():
                return
            if problem != self.problem:
                what = "lost" if self._frames > before else "cannot connect to"
                log.warning("%s %s: %s; trying again", what, self._source.name, problem)
            self.problem = problem
            pause = FIRST_RETRY_SECONDS if self._frames - before >= STEADY_FRAMES else pause
            if self._stop.wait(pause):
                return
            pause = min(2 * pause, LAST_RETRY_SECONDS)

    def _receive(self) -> str | None:
        """One connection. Returns why it was lost, or None if the source has come to its end."""
        source = self._source
        try:
            with source.open(self._stop) as container:
                for frame in self._reader.frames(container):
                    if self.problem:
                        log.warning("connected to %s", source.name)
                        self.problem, self.reconnections = None, self.reconnections + bool(self._frames)
                    self._frames += 1
                    self._queue.put(frame)
            if source.reconnects:
                return "the stream ended"
            if not self._frames:
                raise VideoError("it has no frame that can be decoded")
            return None
        except READ_ERRORS as error:
            # A camera that has worked may refuse while it starts up. A wrong password, tried on, would lock it.
            is_mistake = not self._frames and isinstance(error, (*REFUSALS, *NO_VIDEO))
            problem = source.explain(error)
            if source.reconnects and not is_mistake:
                return problem
        raise VideoError(f"cannot watch {source.name}: {problem}")  # here, so that it has no context with the address
