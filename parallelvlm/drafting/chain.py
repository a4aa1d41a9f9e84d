"""Drafting a token at a time, in turn with the target or alongside it.

Both schedules keep one list, `guess`: what the drafter thinks follows the committed tokens. A
commit that agrees with it shortens it, and any other empties it. That is the whole rollback.

    sequential   write the guess up to the draft size, then have it verified
    overlapped   have the guess verified as it stands, and meanwhile write a window beyond it

With an empty guess the overlapped target takes a plain step, which judges the window's first token.
"""

import os
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from parallelvlm.drafting.device import DeviceDraft
from parallelvlm.drafting.protocol import Draft, DraftContext, Drafter
from parallelvlm.errors import Cancelled
from parallelvlm.runtime import ops
from parallelvlm.runtime.prompt import shared_prefix
from parallelvlm.runtime.stack import TextStack

# Enough that the target's prefill keeps most of a shared CPU, and not so much that a busy machine starves the drafter.
NICENESS = 5


class PrefillTimes(NamedTuple):
    """The target's seconds on a video, from which a drafter's own start-up is judged."""

    vision: float = 0.0
    prefill: float = 0.0
    remaining: float = 0.0  # of the prefill, when the drafter starts


class ChainCosts(NamedTuple):
    """Priors, in plain steps of the target. Measurements replace them within a few rounds."""

    step: float
    crowding: float  # how much the drafter and the target slow each other when they run at once
    startup: float = 0.0  # what the target's prefill will not hide
    can_overlap: bool = True
    runner_up: float = 0.0  # the share of its misses that `propose_tree` makes good
    ends_its_tree: bool = False  # where its own odds say so, which beats any chain of a fixed length


def crowding(drafter: torch.device, target: torch.device) -> float:
    return 1.0 if drafter != target else 2.0 if target.type == "cpu" else 1.4


def pruned_share(stack: TextStack, kept_rows: float, all_rows: int) -> float:
    """The share of a step's cost that is left after pruning. A step is bound by the bytes that it reads."""
    pruned, whole = (stack.step_bytes + rows * stack.row_bytes for rows in (kept_rows, all_rows))
    return pruned / whole


class ChainDrafter(Drafter):
    """A model that continues an answer. It implements `estimate` and `write`, and gets both schedules from here."""

    agreement: ClassVar[float]  # a prior: how often its token is the target's

    def __init__(self, device: torch.device, context: DraftContext) -> None:
        self.device, self.context, self.first_window = device, context, 1
        self.overlapped = False  # the schedule of the next round
        self.judged = (0, False)  # at the last commit: how many guesses were right, and whether one was wrong
        self.step_seconds: float | None = None  # per token, in the last window
        self._answer: list[int] = []
        self._guess: list[int] = []
        self._unread: DeviceDraft | None = None  # the guess, while its end is still on the device
        self._news: Sequence[int] = ()  # tokens emitted while the thread is still writing
        self.is_closed = False
        self._thread: ThreadPoolExecutor | None = None
        self._job: Future[None] | None = None
        self._stream = ops.side_stream(device) if device.type == "cuda" else None

    @abstractmethod
    def estimate(self, times: PrefillTimes, step_seconds: float) -> ChainCosts | None:
        """None if it cannot draft for this request."""

    @abstractmethod
    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        """The tokens after `answer`, of which the target has emitted the first `committed`. A tensor is unread."""

    def prepare(self) -> bool:
        """The policy would like it to draft. Does a little of any work that must come first, and says if it can."""
        return True

    def propose_tree(self, depth: int, deepest: int, least_chance: float) -> Draft | DeviceDraft:
        """A chain of `depth` with a runner-up beside each token.

        If it can tell the chain's chance as it writes, it goes on until that is below `least_chance`, or to `deepest`.
        """
        return self.propose(depth)

    def prefill_in_background(self, prefill: Callable[[], None]) -> None:
        """Runs the prefill of a drafter that has its own cache.

        `prefill` should call `check_cancelled` now and then.
        """

        def work() -> None:
            if self.device.type == "cpu" and sys.platform == "linux":
                os.nice(NICENESS)  # on Linux this is the thread's alone
            with self.context.timer.span("drafter", "prefill"):
                prefill()
            self._write(self.first_window + 1)  # the first of them is the target's first token

        self._in_background(work)

    @property
    def is_prefilling(self) -> bool:
        return not self._answer and self._job is not None and not self._job.done()

    def propose(self, size: int) -> Draft | DeviceDraft:
        if not self.overlapped:
            self._write(size)
            return self._unread or Draft.chain(self._guess[:size])
        pending = self._guess[:size]
        self._in_background(lambda: self._write(len(pending) + size))
        return Draft.chain(pending)

    def commit(self, tokens: Sequence[int]) -> None:
        self._news = tokens
        if self._job:
            job, self._job = self._job, None
            job.result()  # an error on the drafter's thread is raised here
            if not self._answer:
                self._end_thread()  # the prefill's, whose priority cannot be raised again
        self._read()
        right = shared_prefix(self._guess, tokens)
        self.judged = (right, self._refuted())
        self._guess = self._guess[right:] if right == len(tokens) else []
        self._answer += tokens
        self._news = ()

    def close(self) -> None:
        """Stops the work in flight, and returns once its thread has ended."""
        self.is_closed = True
        self._end_thread()

    def _write(self, goal: int) -> None:
        """Extends the guess to `goal` tokens, or to the end of the answer, or until it is known to be wrong.

        Tokens that stay on the device show neither, so there a window is written whole.
        """
        timer, sampler = self.context.timer, self.context.sampler
        answer = self._answer + self._guess
        tokens, began = self.write(list(answer), len(self._answer)), timer.now()
        room, written, unread = min(goal, sampler.max_new_tokens - len(self._answer)) - len(self._guess), 0, []
        with timer.span("drafter", "draft"):
            while written < room and not self._refuted() and not (answer and sampler.finish_reason(answer)):
                self.check_cancelled()
                if (token := next(tokens, None)) is None:
                    break
                if isinstance(token, Tensor):
                    unread.append(token)
                else:
                    answer.append(token)
                    self._guess.append(token)
                written += 1
        if unread:
            known = ops.to_device(torch.tensor(self._guess, dtype=torch.long), unread[0].device)
            self._unread = DeviceDraft.chain(torch.cat([known, *unread]))
        self.step_seconds = (timer.now() - began) / written if written and self._answer else None

    def _read(self) -> None:
        if unread := self._unread:
            if self.step_seconds is not None:  # so far, only the time to queue a step
                self.step_seconds += unread.host_copy.lag() / (len(unread) - len(self._guess))
            self._guess, self._unread = list(unread.read().tokens), None

    def _refuted(self) -> bool:
        return shared_prefix(self._guess, self._news) < min(len(self._guess), len(self._news))

    def check_cancelled(self) -> None:
        """Raises if the work is no longer wanted."""
        if self.is_closed:
            raise Cancelled("the answer has ended")

    def _in_background(self, work: Callable[[], None]) -> None:
        def on_own_stream() -> None:
            try:
                with torch.cuda.stream(self._stream):
                    work()
            finally:  # also when it is cancelled: what it has queued writes to a cache that may be freed next
                if self._stream:
                    self._stream.synchronize()

        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
        self._thread = self._thread or ThreadPoolExecutor(1, "parallelvlm-drafter")
        self._job = self._thread.submit(on_own_stream if self._stream else work)

    def _end_thread(self) -> None:
        if self._thread:
            self._thread.shutdown()
            self._thread = None
