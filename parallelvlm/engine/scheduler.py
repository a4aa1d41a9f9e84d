"""Which requests run in a step, and which wait."""

from collections import deque
from typing import NamedTuple

from parallelvlm.engine.request import Request
from parallelvlm.kernels.plan import MAX_ROWS

MAX_RUNNING = MAX_ROWS  # each needs a row in every pass


class Schedule(NamedTuple):
    decoding: list[Request]  # they share one pass
    prefilling: list[Request]  # the first advances by a chunk or a few, and short texts share a pass


class Scheduler:
    """First come, first served, for as long as the KV caches of the running requests fit in `max_rows`."""

    def __init__(self, max_rows: float, spare_rows: int, in_lockstep: bool) -> None:
        """Processes that run `in_lockstep` must make the same passes, so there nothing may depend on a clock."""
        self._max_rows, self._spare_rows, self._in_lockstep = max_rows, spare_rows, in_lockstep
        self.waiting: deque[Request] = deque()  # any thread may append to this
        self.running: list[Request] = []
        self._last_was_text = False

    def cancelled(self) -> list[Request]:
        return [request for request in (*self.running, *self.waiting.copy()) if request.is_cancelled]

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)

    def any_decoding(self) -> bool:
        return not self._in_lockstep and any(request.is_decoding for request in self.running)

    def schedule(self) -> Schedule:
        while self.waiting and self._has_room_for(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        decoding = [request for request in self.running if request.is_decoding]
        prefixes = [request.prefix for request in decoding]
        decoding.sort(key=lambda request: prefixes.index(request.prefix))  # neighbours share the reading of theirs
        prefilling = self._next_prefills()
        if self._in_lockstep:
            return Schedule([] if prefilling else decoding, prefilling)
        ready = [request for request in decoding if request.policy and request.policy.is_ready]
        return Schedule(ready or decoding, prefilling)

    def _next_prefills(self) -> list[Request]:
        """Text on a built prefix is quick, so it does not wait for a new video. The two kinds take turns."""
        unstarted = [request for request in self.running if not request.is_decoding]
        texts = [request for request in unstarted if request.prefix.is_built]
        videos = [request for request in unstarted if not request.prefix.is_built]  # the earliest builds its prefix
        self._last_was_text = bool(texts) and not (videos and self._last_was_text)
        return texts if self._last_was_text else videos[:1]

    def _has_room_for(self, request: Request) -> bool:
        """One request is always let in. An answer counts at its longest, so that none is ever pushed out."""
        together = [*self.running, request]
        videos = {each.prefix: each.layout.end for each in together}
        texts = (len(each.ids) - each.layout.end + each.sampler.max_new_tokens + self._spare_rows for each in together)
        return not self.running or (
            len(together) <= MAX_RUNNING and sum(videos.values()) + sum(texts) <= self._max_rows
        )
