"""A client's side of a request: it takes the engine's events on the caller's own thread, and makes the answer."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from inspect import iscoroutinefunction

from parallelvlm.answer import Answer, Cue, Logprob, OnProgress, Progress, Stats
from parallelvlm.engine.accept import Verdict
from parallelvlm.engine.core import Engine
from parallelvlm.engine.detokenizer import AnswerText
from parallelvlm.engine.request import Request
from parallelvlm.errors import Cancelled, OptionError, memory_advice

WHAT_TO_LOWER = "lower num_frames, max_pixels, max_new_tokens or prefill_cache_mb"


def check_on_progress(on_progress: object) -> None:
    if not (on_progress is None or callable(on_progress)) or iscoroutinefunction(on_progress):
        raise OptionError(f"on_progress must be a function, and not an async one; got {on_progress!r}")


class Call:
    """Nothing is submitted until it is started. The answer has what the caller took, even if the engine got further."""

    def __init__(
        self,
        engine: Engine,
        request: Request,
        on_progress: OnProgress | None = None,
        retry: Callable[[BaseException], Request | None] | None = None,
        transcript: Sequence[Cue] = (),
    ) -> None:
        """`retry` takes the error of a request that has given no token, and may return another to run in its place."""
        check_on_progress(on_progress)
        self.engine, self._on_progress, self._retry = engine, on_progress, retry
        self._transcript = transcript  # the cues that the prompt has
        self.request: Request | None = request  # None once the call has ended, which frees its cache
        self.on_start: Callable[[], object] = lambda: None
        self.on_end: Callable[[Request, Answer | None], object] = lambda *_: None  # with no answer if it failed
        self.answer: Answer | None = None
        self.frame_times: Sequence[float] | None = None  # for the answer, if they are not those that the model is told
        lead = request.sampler.constraint.lead if request.sampler.constraint else ""
        thinking = engine.target.template.thinking_after(request.ids)
        self.written = AnswerText(engine.target.tokenizer, thinking, lead, request.calling)
        self._is_started = self._has_failed = False
        self.tokens, self.logprobs, self._verdicts = list[int](), list[Logprob](), list[Verdict]()  # taken so far

    def start(self) -> None:
        if self.request and not self._is_started:
            try:
                self.on_start()
            except BaseException:
                self.request = None  # one that cannot start has ended
                raise
            self._is_started = True
            self.engine.submit(self.request)

    @property
    def is_running(self) -> bool:
        return self.request is not None and not self.request.is_cancelled

    def has_news(self, streaming: bool) -> bool:
        """Whether `take` would not have to wait. A caller who looks only at the end is not woken before it."""
        request = self.request
        return not request or request.is_finished or (bool(request.events) and (streaming or bool(self._on_progress)))

    def take(self) -> str:
        """Handles the next event, or the end. Returns any new text, and raises the request's error."""
        if not (request := self.request):
            return ""
        is_finished = request.is_finished  # read first: it is set after the last event
        if request.events:
            event = request.events.popleft()
            if isinstance(event, Verdict):
                return self._add(event, request)
            self._report(event)
        elif is_finished and (again := self._second_try(request)):
            self.request = again
            self.engine.submit(again)
        elif is_finished:
            self.close()
            with memory_advice(f"answering a prompt of {len(request.ids)} tokens", WHAT_TO_LOWER):
                if request.error:
                    raise request.error
        return ""

    def _second_try(self, request: Request) -> Request | None:
        return self._retry(request.error) if self._retry and request.error and not self.tokens else None

    def _add(self, verdict: Verdict, request: Request) -> str:
        self.tokens += verdict.tokens
        self.logprobs += verdict.logprobs
        piece = self.written.piece(self.tokens, final=verdict.finish_reason is not None)
        self._verdicts.append(verdict)  # last, so that an answer which an interrupt cut short never counts as whole
        with suppress(Cancelled) if verdict.finish_reason else nullcontext():  # too late to cancel
            self._report(Progress("decode", len(self.tokens), request.sampler.max_new_tokens))
        return piece

    def _report(self, progress: Progress) -> None:
        try:
            is_wanted = not self._on_progress or self._on_progress(progress) is not False
        except BaseException as error:
            self._has_failed = not isinstance(error, Cancelled)
            if isinstance(error, StopIteration):  # a stream would take it for its own end
                raise RuntimeError("on_progress raised StopIteration") from error
            raise
        if not is_wanted:
            raise Cancelled(f"cancelled during {progress.stage}")

    def close(self, wait: bool = True) -> None:
        """Cancels whatever is left of the request. If an interrupt cuts this short, the next call goes on with it."""
        request = self.request if self._is_started else None
        if request and not request.is_finished:
            self.engine.cancel(request, wait)
        try:
            if request and request.is_finished:
                is_finished_prefill = not (request.picker or request.error or request.is_cancelled)
                self.answer = self._answer(request) if self._verdicts or is_finished_prefill else None
                self.on_end(request, None if self._has_failed else self.answer)
        finally:
            self.request, self._retry = None, None

    def _answer(self, request: Request) -> Answer:
        assert request.policy
        verdicts, visual_tokens = self._verdicts, request.layout.visual_tokens
        drafter, schedule = request.policy.choice
        kept, kept_tokens = None, 0
        if drafter in self.engine.drafters.seeing_video and visual_tokens:
            prefix = request.prefix.built
            assert prefix
            keep = prefix.keep | (not request.policy.is_pruned(drafter))
            kept, kept_tokens = prefix.patches(keep).tolist(), visual_tokens - int((~keep).sum())
        timer, times = request.timer, request.times[: len(verdicts)] or [request.timer.now()]
        stats = Stats(
            drafter=drafter,
            schedule=schedule,
            backend=self.engine.target.stack.backend,
            seed=request.sampler.seed,
            prompt_tokens=len(request.ids),
            reused_tokens=request.reused,
            visual_tokens=visual_tokens,
            kept_visual_tokens=kept_tokens,
            new_tokens=len(self.tokens),
            target_passes=len(verdicts[1:]),
            drafted_tokens=sum(verdict.drafted for verdict in verdicts),
            accepted_tokens=sum(verdict.accepted for verdict in verdicts),
            read_seconds=timer.seconds("read"),
            vision_seconds=timer.seconds("vision"),
            prefill_seconds=timer.seconds("prefill"),
            first_token_seconds=times[0],
            decode_seconds=times[-1] - times[0],
            total_seconds=times[-1],
            encoded_frames=timer.encoded_frames,
            lossy=(*self.engine.target.lossy, *request.redundancy.lossy),
        )
        sampler, has_ended = request.sampler, bool(self.tokens) and self.tokens[-1] in request.sampler.eos
        start = request.constraint_start(self.tokens)
        has_reached_choices = start is not None and start < len(self.tokens)
        return Answer(
            text=self.written.text,
            token_ids=self.tokens,
            finish_reason=(verdicts[-1].finish_reason or "cancelled") if verdicts else "length",
            stats=stats,
            drafted=[index < verdict.accepted for verdict in verdicts for index in range(len(verdict.tokens))],
            gaps=[gap for verdict in verdicts for gap in verdict.gaps],
            kept=kept,
            timeline=sorted(timer.timeline, key=lambda span: span.start),
            parsed=sampler.constraint.parse(self.written.text) if sampler.constraint and has_ended else None,
            probabilities=request.choices.probabilities if request.choices and has_reached_choices else None,
            logprobs=None if sampler.logprobs is None else self.logprobs,
            frame_times=list(self.frame_times or request.layout.frame_times),
            reasoning=self.written.reasoning,
            transcript=list(self._transcript),
            tool_calls=self.written.calls,
        )


def run_together(
    calls: Sequence[Call], return_exceptions: bool = False, stop: threading.Event | None = None
) -> list[Answer | Exception]:
    """Runs calls to one engine as a batch. Unless errors are to be returned, the first one cancels the rest.

    Once another thread has set `stop`, it raises `Cancelled` after the engine's present step.
    """
    errors: dict[Call, Exception] = {}
    is_stopped = stop.is_set if stop else bool
    with ExitStack() as closing:
        for call in calls:
            closing.callback(call.close)
            call.start()
        while unfinished := [call for call in calls if call.request]:
            unfinished[0].engine.wait(
                lambda: is_stopped() or any(call.has_news(streaming=False) for call in unfinished)
            )
            if is_stopped():
                raise Cancelled("stopped")
            for call in unfinished:
                try:
                    while call.request and call.has_news(streaming=False):
                        call.take()
                except Exception as error:
                    if not return_exceptions:
                        raise
                    errors[call] = error
                    call.close()
    return [errors.get(call) or _answer_of(call) for call in calls]


def run(*calls: Call, stop: threading.Event | None = None) -> list[Answer]:
    run_together(calls, stop=stop)
    return [_answer_of(call) for call in calls]


def _answer_of(call: Call) -> Answer:
    assert call.answer
    return call.answer
