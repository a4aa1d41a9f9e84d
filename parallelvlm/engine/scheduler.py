"""Which requests run in a step, and which wait."""

import math
import time
import weakref
from collections import deque
from typing import NamedTuple

from parallelvlm.engine.request import Request
from parallelvlm.errors import Cancelled
from parallelvlm.kernels.plan import MAX_ROWS

MAX_RUNNING = MAX_ROWS  # each needs a row in every pass
OVERTAKING_TURNS = 15  # at most, for each one of the oldest prompt, whose chunks are larger
SLOW_READ_SECONDS = 0.5  # later videos wait this long in all for an earlier one's frames, so that few are begun


class Preempted(Cancelled):
    """A request of endless patience gave up its memory to another. Its client submits it again."""


class Schedule(NamedTuple):
    decoding: list[Request]  # they share one pass
    prefilling: list[Request]  # the first advances by a chunk or a few, and short texts share a pass


class Scheduler:
    """First come, first served, for as long as the KV caches of the running requests fit in `max_rows`.

    Work that is done ahead of a question has `patience`, and gives way to questions.
    """

    def __init__(self, max_rows: float, spare_rows: int, in_lockstep: bool) -> None:
        """Processes that run `in_lockstep` must make the same passes, so there nothing may depend on a clock."""
        self._max_rows, self._spare_rows, self._in_lockstep = max_rows, spare_rows, in_lockstep
        self.waiting: deque[Request] = deque()  # any thread may append to this
        self.running: list[Request] = []
        self._overtakers: list[weakref.ref[Request]] = []  # who had each turn since the oldest prompt's last
        self._passed_over: weakref.WeakKeyDictionary[Request, float] = weakref.WeakKeyDictionary()  # since when

    def cancelled(self) -> list[Request]:
        return [request for request in (*self.running, *self.waiting.copy()) if request.is_cancelled]

    def remove(self, request: Request) -> None:
        """It may be in neither queue, or after an interrupt in both."""
        for queue in (self.waiting, self.running):
            if request in queue:
                queue.remove(request)

    def any_decoding(self) -> bool:
        return not self._in_lockstep and any(request.is_decoding for request in self.running)

    def waiting_for(self, builder: Request) -> list[Request]:
        """The other requests on the prefix that this one is building."""
        return [each for each in self.running if each.prefix is builder.prefix and each is not builder]

    def schedule(self) -> Schedule:
        self._admit()
        decoding = [request for request in self.running if request.is_decoding]
        prefixes = [request.prefix for request in decoding]
        decoding.sort(key=lambda request: prefixes.index(request.prefix))  # neighbours share the reading of theirs
        prefilling = self._next_prefills()
        if self._in_lockstep:
            return Schedule([] if prefilling else decoding, prefilling)
        ready = [request for request in decoding if request.policy and request.policy.is_ready]
        return Schedule(ready or decoding, prefilling)

    def _admit(self) -> None:
        for request in sorted(self.waiting.copy(), key=lambda each: each.handling.patience):
            if request not in self.running:
                if not self._has_room_for(request):
                    self._preempt_for(request)
                    return
                self.running.append(request)
            self.waiting.remove(request)  # only now, so that an interrupt cannot lose it

    def _preempt_for(self, request: Request) -> None:
        wanted = {each.prefix for each in (*self.running, request) if each.handling.patience < math.inf}
        for each in self.running if request.prefix in wanted else ():
            if each.prefix not in wanted:
                each.error, each.is_cancelled = Preempted("it made room for a question"), True

    def _gives_way(self) -> set[Request]:
        """A request does not give way to one that is waiting for its prefix."""
        least = min((request.handling.patience for request in self.running), default=0.0)
        wanted = {request.prefix for request in self.running if request.handling.patience == least}
        now = time.monotonic()
        return {
            request
            for request in self.running
            if request.handling.patience > least
            and not (request.has_frames and request.prefix in wanted)
            and now - self._passed_over.setdefault(request, now) < request.handling.patience
        }

    def _next_prefills(self) -> list[Request]:
        """Far shorter prompts overtake the oldest, and text overtakes frames. The oldest gets a turn after each."""
        if not (ready := self._ready_to_prefill()):
            return []
        oldest, by_length = ready[0], sorted(ready, key=lambda request: request.rows_to_prefill)
        shorter = [
            request
            for request in by_length
            if 2 * request.rows_to_prefill < oldest.rows_to_prefill or request.has_frames < oldest.has_frames
        ]
        has_ended = bool(self._overtakers) and self._overtakers[-1]() not in ready
        overtakes = shorter and not has_ended and len(self._overtakers) < OVERTAKING_TURNS
        first = shorter[0] if overtakes else oldest
        self._overtakers = [*self._overtakers, weakref.ref(first)] if overtakes else []
        texts = [request for request in by_length if not request.has_frames and request is not first]
        return [first] if first.has_frames else [first, *texts]

    def _ready_to_prefill(self) -> list[Request]:
        """The requests that can prefill, in order of arrival. Of those on a new prefix, the earliest builds it."""
        ready, building, videos_wait, gives_way = [], set(), False, self._gives_way()
        for request in self.running:
            if request.is_decoding or request.prefix in building:
                continue
            if request.has_frames:
                building.add(request.prefix)
            if request in gives_way:
                continue
            if request.reader and not (request.reader.is_ready or self._in_lockstep):
                videos_wait |= request.read_seconds < SLOW_READ_SECONDS
            elif not (videos_wait and request.has_frames and not request.prefill):
                ready.append(request)
        return ready

    def _has_room_for(self, request: Request) -> bool:
        """One request is always let in. An answer counts at its longest, so that none is ever pushed out."""
        together = [*self.running, request]
        videos = {each.prefix: each.layout.end for each in together}
        texts = (len(each.ids) - each.layout.end + each.sampler.max_new_tokens + self._spare_rows for each in together)
        return not self.running or (
            len(together) <= MAX_RUNNING and sum(videos.values()) + sum(texts) <= self._max_rows
        )
