"""The engine. Start reading at `Engine.step`."""

import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parallelvlm.answer import Progress, Span
from parallelvlm.drafting import DeviceDraft, Draft
from parallelvlm.drafting.registry import DrafterRegistry
from parallelvlm.engine.accept import Verdict, accept
from parallelvlm.engine.batch import Pass, Verified, conclude, prefill_together, propose, verify
from parallelvlm.engine.constraints.choosing import constraint_for
from parallelvlm.engine.device_sampling import device_sampler
from parallelvlm.engine.driver import Driver
from parallelvlm.engine.prefill import Prefiller, tail_of
from parallelvlm.engine.prefix import PrefixCache
from parallelvlm.engine.request import Request
from parallelvlm.engine.sampling import Sampler
from parallelvlm.engine.scheduler import Scheduler
from parallelvlm.errors import ParallelVLMError
from parallelvlm.kernels.plan import MAX_ROWS
from parallelvlm.models import Vlm
from parallelvlm.models.tool_calls import Calling
from parallelvlm.options import (
    ANSWER_TOKENS,
    MAX_DRAFT_SIZE,
    THINKING_TOKENS,
    DraftOptions,
    GenerationOptions,
    MemoryOptions,
)
from parallelvlm.runtime.memory import Need, peak_bytes
from parallelvlm.runtime.placement import free_bytes
from parallelvlm.runtime.stack import TextStack, run_to_end

# Between two passes, a prefill begins no new chunk after this long. It is several passes' time, since otherwise each
# answer would end before the next video is encoded, and no pass would be shared.
CPU_PREFILL_SECONDS, GPU_PREFILL_SECONDS = 0.2, 0.05
IDLE_SECONDS = 0.002  # between steps, while every request is waiting for frames
SHAPE_HEAD_COPIES = 3  # of each of its taps: for the request, for the prefix, and the visual rows of the latter
KV_SHARE = 0.5  # of the free memory, for running requests; the rest is for activations and the prefix cache


class Engine:
    """Any thread may `submit`, `wait` and `cancel`. All else happens in `step`, on one thread at a time."""

    def __init__(
        self,
        target: Vlm,
        options: DraftOptions,
        memory: MemoryOptions,
        draft_models: Mapping[str, Any] | None = None,
        visual_taps: Sequence[int] = (),
        always_score: bool = False,
        batch_stack: TextStack | None = None,
    ) -> None:
        """`visual_taps` are the layers whose visual rows are saved with each prefix, for a shape head.

        A prefix gets pruning scores if a drafter needs them, or with `always_score`.

        `batch_stack` is a rounded copy to run the passes that requests share. Answers are then not the target's own.
        """
        self._batch_stack = batch_stack or target.stack
        self.target, self.options, self.memory = target, options, memory
        self.drafters = DrafterRegistry(target, draft_models or {}, options)
        # A hook may do something else the next time, so with one nothing is kept.
        self.prefixes = PrefixCache(0 if target.hooks else memory.prefill_cache_mb)
        self.adapter_state = target.adapters.state()
        self._visual_taps = visual_taps
        self._longest_prompt = self._rows_in_free_memory()
        budget = (memory.batch_memory_mb or 0) * 2**20 or KV_SHARE * free_bytes(target.stack.device)
        self.scheduler = Scheduler(
            target.ranks.agree(budget / target.stack.row_bytes),
            MAX_DRAFT_SIZE + self.drafters.scratch_rows + target.stack.recurrent_bytes // target.stack.row_bytes,
            in_lockstep=target.ranks.count > 1,
        )
        self._prefiller = Prefiller(
            target,
            self.drafters,
            self.prefixes,
            options.keep_ratio,
            options.selector,
            always_score,
            visual_taps,
            self.scheduler.any_decoding,
        )
        self._prefill_seconds = CPU_PREFILL_SECONDS if target.stack.device.type == "cpu" else GPU_PREFILL_SECONDS
        self._driver = Driver()
        self._prefill_needs = [need for need in (*target.stack.prefill_needs(), *self.needs()) if need.fixed >= 0]
        self._reserved_rows: tuple[list[int], int] = ([], 0)
        self._idle_seconds, self._last_step = 0.0, time.perf_counter()

    def longest_prompt(self, wanted: int) -> int:
        """How many tokens there is memory for. What running requests and the prefix cache hold counts as free."""
        if wanted <= self._longest_prompt:
            return self._longest_prompt
        return max(self._longest_prompt, self._rows_in_free_memory())

    def _rows_in_free_memory(self) -> int:
        return self.target.ranks.agree(self.target.stack.rows_in_free_memory(self.needs()))

    def needs(self) -> list[Need]:
        """What a request holds during its prefill, beside what the layer stack does."""
        deepstack = self.target.tower.deepstack_layers
        frame_cache = 1 + deepstack  # copies of the prompt's hidden states, as are the other terms
        shape_head = SHAPE_HEAD_COPIES * len(self._visual_taps)
        return [self.target.stack.states_need(deepstack + frame_cache + shape_head), *self.drafters.needs()]

    def sampler(self, ids: list[int], options: GenerationOptions, calling: Calling | None = None) -> Sampler:
        """Checks a request's options. An answer ends where the model's context does."""
        target = self.target
        target.hooks.check_unchanged()
        if (state := target.adapters.state()) != self.adapter_state:
            self.adapter_state = state
            self.prefixes.recent.clear()
        room = target.family.room_after(len(ids))
        most = options.max_new_tokens or (THINKING_TOKENS if target.template.thinks_after(ids) else ANSWER_TOKENS)
        options = replace(options, max_new_tokens=most)  # which checks min_new_tokens against it
        if most > room:
            warnings.warn(f"the model's context leaves room for only {room} new tokens", stacklevel=2)
            at_least = options.min_new_tokens and min(options.min_new_tokens, room)
            options = replace(options, max_new_tokens=room, min_new_tokens=at_least)
        if options.seed is None:
            options = replace(options, seed=target.ranks.agree(secrets.randbits(32)))
        constraint = constraint_for(target, ids, options, calling)
        return Sampler(target.generation_config, options, ids, target.tokenizer, target.stack.vocabulary, constraint)

    def submit(self, request: Request) -> None:
        request.prefix = self.prefixes.acquire(request.prefix_key, request)
        self.scheduler.waiting.append(request)

    def wait(self, until: Callable[[], bool]) -> None:
        """Steps, or lets another thread step, until a condition on submitted requests holds."""
        self._driver.run(self.step, until)

    def cancel(self, request: Request, wait: bool = True) -> None:
        """Without `wait`, a request that another thread is stepping ends in that thread's next step."""
        request.is_cancelled = True
        self._driver.run(lambda: self._drop(request), lambda: request.is_finished, wait)

    def step(self) -> None:
        """Every running answer gets one pass, and then one prompt, or several short ones, get a little further."""
        self._idle_seconds += time.perf_counter() - self._last_step
        for request in self.scheduler.cancelled():
            self._drop(request)
        with self._working():
            decoding, prefilling = self.scheduler.schedule()
            self._reserve_memory()
            if decoding:
                self._decode(decoding)
            if prefilling and not self._prefill_texts(prefilling):
                self._prefill(prefilling[0], self._prefill_seconds if decoding else 0.0)
            self._reserve_memory()
        if not (decoding or prefilling):
            time.sleep(IDLE_SECONDS)
        self._last_step = time.perf_counter()

    def _reserve_memory(self) -> None:
        """Tells the 4-bit copy what the running requests may yet take, whenever that changes."""
        running, stack = self.scheduler.running, self.target.stack
        prompts = [
            len(each.ids) if each.has_frames else len(each.ids) - each.layout.end
            for each in running
            if not each.is_decoding
        ]
        answers = sum(each.sampler.max_new_tokens for each in running)
        if (prompts, answers) != self._reserved_rows:
            self._reserved_rows = prompts, answers
            prefills = sum(peak_bytes(self._prefill_needs, stack.device, rows) for rows in prompts)
            self.target.int4.reserve(self, prefills + answers * stack.row_bytes)

    def _decode(self, batch: Sequence[Request]) -> None:
        budget = self.drafters.costs.budget(len(batch))
        for request in batch:
            if request.draft is None:  # else an interrupt cut the last step short
                with self._isolated(request):
                    propose(self.target.stack, request, budget, may_draft=self.options.drafter != "none")
        if batch := [request for request in batch if not request.is_finished]:
            self._verify(batch)

    def _verify(self, batch: Sequence[Request]) -> None:
        starts, drafts = [request.timer.now() for request in batch], [request.draft or Draft() for request in batch]
        is_alone, results = len(batch) == 1, self._try_pass(verify, batch)
        if results is None:
            if not is_alone:  # there is no telling whose fault it was, so each tries alone
                for request in batch:
                    self._verify([request])
            return

        for request, began, draft, verified in zip(batch, starts, drafts, results, strict=True):
            with self._isolated(request):
                verdict = conclude(self.target.stack, request, verified)
                request.timer.timeline.append(span := Span("target", "verify", began, request.timer.now()))
                timed_rows = len(draft) + 1 if is_alone else 0  # a shared pass says nothing of one request's rows
                self._emit(request, verdict, timed_rows, span.end - began)
        if not (is_alone or any(isinstance(draft, DeviceDraft) for draft in drafts)):  # whose time is in it too
            rows = sum(len(draft) + 1 for draft in drafts)
            self.drafters.costs.record_batch(len(batch), rows, batch[0].timer.now() - starts[0])

    def _try_pass(self, run: Pass, batch: Sequence[Request]) -> list[Verified] | None:
        """None if it failed, which ends a request that was alone in it."""
        try:
            return run(self._batch_stack, batch)
        except Exception as error:
            if _is_interrupt(error):
                raise
            if len(batch) == 1:
                self._finish(batch[0], error)
        return None

    def _prefill_texts(self, waiting: Sequence[Request]) -> bool:
        """Questions on built prefixes share a pass. False if there were not two that could."""
        if len(waiting) < 2 or waiting[0].prefill:
            return False
        batch, rows = list[Request](), 0
        for request in waiting:
            with self._isolated(request):
                self._prefiller.resume(request)
            if request.is_finished:
                return True
            needs_passes = request.choices and request.choices.needs_passes
            if request.prefill or needs_passes or (rows := rows + len(request.unwritten)) > MAX_ROWS:
                break
            batch.append(request)
        starts = [request.timer.now() for request in batch]
        if len(batch) < 2 or (results := self._try_pass(prefill_together, batch)) is None:
            return False
        layers = len(self.target.stack.layers)
        for request, began, (logits, _, states) in zip(batch, starts, results, strict=True):
            with self._isolated(request):
                request.state.commit()
                for listener, own in zip(request.listeners, states, strict=True):
                    listener.observe(own)
                request.timer.timeline.append(Span("target", "prefill", began, request.timer.now()))
                request.events.append(Progress("prefill", layers, layers))
                run_to_end(self._prefiller.score_choices(request, logits))
                self._first_token(request, logits)
        return True

    def _prefill(self, request: Request, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        with self._isolated(request):
            request.prefill, request.reader = request.prefill or self._prefiller.run(request), None
            while True:
                try:
                    pause = next(request.prefill)
                except StopIteration as end:
                    self._first_token(request, end.value)
                    return
                if isinstance(pause, Progress):
                    is_ahead = request.handling.patience and request.has_frames  # then its progress is theirs
                    for each in (request, *(self.scheduler.waiting_for(request) if is_ahead else ())):
                        each.events.append(pause)
                elif pause and not pause.is_ready:
                    request.reader, request.waits_since = pause, request.timer.now()
                if request.reader or time.perf_counter() >= deadline:
                    return

    def _first_token(self, request: Request, logits: Tensor) -> None:
        request.prefill, request.idle_before = None, self._idle_seconds
        if request.picker is None:
            self._finish(request)
            return
        request.device_sampler = device_sampler(self.target.stack, request.picker)
        verdict = accept(Draft(), logits, [], request.picker)
        self._emit(request, verdict.with_logprobs(logits, request.sampler.logprobs))

    def _emit(self, request: Request, verdict: Verdict, rows: int = 0, seconds: float = 0.0) -> None:
        request.tokens += verdict.tokens
        request.uncommitted = (verdict.tokens, rows, seconds)
        request.times.append(request.timer.now() - (self._idle_seconds - request.idle_before))
        request.events.append(verdict)
        if verdict.finish_reason:
            self._finish(request)

    def _drop(self, request: Request) -> None:
        with self._working():
            self._finish(request)
            self._reserve_memory()

    def _finish(self, request: Request, error: BaseException | None = None) -> None:
        """Ends its threads, and leaves what it computed to later requests. After an interrupt it can be repeated."""
        try:
            if request.prefill:
                request.prefill.close()
            if request.policy:
                request.policy.close()
                if not (request.unwritten or error or request.prefix_key is None):
                    request.tail = tail_of(request)
                if not request.handling.frame_cache:
                    self.prefixes.remember(request.prefix, request.tail)
        except Exception as late:
            error = error or late
        finally:
            self.prefixes.release(request.prefix_key, request)
            self.scheduler.remove(request)
            request.prefill, request.error, request.is_finished = None, request.error or error, True

    @contextmanager
    def _isolated(self, request: Request) -> Iterator[None]:
        """An error ends this request alone, and goes to its client. An interrupt goes to the thread that it hit."""
        try:
            yield
        except BaseException as error:
            is_interrupt = _is_interrupt(error)
            if not request.is_finished:
                cut_short = f"the request was cut short by a {type(error).__name__} in another call; ask again"
                self._finish(request, ParallelVLMError(cut_short) if is_interrupt else error)
            if is_interrupt:
                raise

    @contextmanager
    def _working(self) -> Iterator[None]:
        """A step works for other threads too, so it must not take on this one's inference mode or autocast."""
        own_types = torch.autocast(self.target.stack.device.type, enabled=False)
        with self.target.lock, torch.inference_mode(False), torch.no_grad(), own_types:
            yield


def _is_interrupt(error: BaseException) -> bool:
    """What a signal's handler raises, which has nothing to do with the work that it lands in."""
    return isinstance(error, TimeoutError) or not isinstance(error, Exception)
