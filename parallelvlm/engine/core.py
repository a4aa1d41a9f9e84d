"""One answer from start to end: prefill, the loop, text, and figures."""

import secrets
import warnings
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from parallelvlm.draft_models import DraftModels
from parallelvlm.drafting import DraftContext
from parallelvlm.drafting.itself import SCRATCH_ROWS
from parallelvlm.drafting.policy import DraftPolicy
from parallelvlm.drafting.registry import DrafterRegistry
from parallelvlm.engine.prefill import prefill
from parallelvlm.engine.prefix import Prefix
from parallelvlm.engine.sampling import Sampler
from parallelvlm.engine.speculate import Verdict, speculate
from parallelvlm.errors import Cancelled, OptionError, memory_advice
from parallelvlm.models import PromptLayout, Vlm
from parallelvlm.options import MAX_DRAFT_SIZE, DraftOptions, GenerationOptions, RedundancyOptions
from parallelvlm.runtime.lru import LruCache
from parallelvlm.runtime.prompt import Prompt
from parallelvlm.stats import Answer, Monitor, Stats
from parallelvlm.stream import Deliver, Detokenizer, Pieces
from parallelvlm.vision.redundancy import efficient_video_sampling

WHAT_TO_LOWER = "lower num_frames, max_pixels, max_new_tokens or prefill_cache_mb"


class Engine:
    def __init__(self, target: Vlm, models: DraftModels, options: DraftOptions, cache_bytes: float) -> None:
        self.target, self.models, self.options = target, models, options
        # Of scenes, and of encoded frames. A hook may do something else the next time, so with one nothing is reused.
        self.cache = LruCache(0 if target.hooks else cache_bytes)
        self._roster = DrafterRegistry(target, models, options)

    def scene(self, layout: PromptLayout, redundancy: RedundancyOptions) -> Prefix:
        if redundancy.video_pruning_rate and not layout.grid:
            raise OptionError("video_pruning_rate needs a prompt with exactly one video, and no image")
        scene = self._roster.scene(layout)
        scene.redundancy = redundancy
        return scene

    def _encode(self, scene: Prefix, monitor: Monitor) -> Prompt | None:
        """None if the scene's cache has the video already. EVS replaces the scene's layout by what it keeps."""
        layout = scene.layout
        if scene.prefilled or not layout.end:
            return None
        prompt = self.target.encode(layout, monitor, partial(monitor.report, "vision"), cache=self.cache)
        if not (rate := scene.redundancy.video_pruning_rate):
            return prompt
        with monitor.span("target", "vision"):
            keep = ~prompt.visual
            tokens = prompt.embeddings[prompt.visual].unflatten(0, (layout.frame_count, -1))
            keep[prompt.visual] = efficient_video_sampling(tokens, rate).flatten()
            scene.layout, scene.sight = layout.pruned(keep), None  # a shape head reads whole frames
            return replace(prompt.select(keep), frames=scene.layout.frames)

    def sampler(self, ids: list[int], options: GenerationOptions) -> Sampler:
        """Checks a request. An answer ends where the model's context does."""
        target = self.target
        target.hooks.check_unchanged()
        room = target.family.room_after(len(ids))
        if options.max_new_tokens > room:
            warnings.warn(f"the model's context leaves room for only {room} new tokens", stacklevel=2)
            at_least = options.min_new_tokens and min(options.min_new_tokens, room)
            options = replace(options, max_new_tokens=room, min_new_tokens=at_least)
        if options.seed is None:
            options = replace(options, seed=target.ranks.agree(secrets.randbits(32)))
        return Sampler(target.model.generation_config, options, ids, target.tokenizer, target.stack.vocabulary)

    def read(self, scene: Prefix, context: DraftContext) -> tuple[Tensor, int]:
        """`prefill`, for a caller that drafts for itself. The block drafter reads along, for the next question."""
        block = scene.block

        def start_drafters(_: float) -> None:
            if block:
                block.start(context)

        prompt = self._encode(scene, context.monitor)
        _reserve(context)
        with closing(block) if block else nullcontext():
            return prefill(
                self.target, scene, context.ids, self._roster.selector, start_drafters, context.monitor, prompt
            )

    def answer(self, scene: Prefix, ids: list[int], sampler: Sampler, monitor: Monitor, deliver: Deliver) -> Pieces:
        """Yields the text, and delivers the answer once it ends or is cancelled."""
        return self.target.turns.over(self._answer(scene, ids, sampler, monitor, deliver))

    def _answer(self, scene: Prefix, ids: list[int], sampler: Sampler, monitor: Monitor, deliver: Deliver) -> Pieces:
        advice = memory_advice(f"answering a prompt of {len(ids)} tokens", WHAT_TO_LOWER)
        with advice, closing(self._roster.policy(scene)) as policy:
            prompt = self._encode(scene, monitor)
            ids = scene.layout.shorten(ids)
            context = DraftContext(ids, sampler, scene.layout, scene.keep, scene.cache, monitor)
            transcript = Transcript(self.target, scene, context)
            _reserve(context)

            def start_drafters(hidden_seconds: float) -> None:
                self._roster.start(policy, context, scene, hidden_seconds)

            logits, reused = prefill(self.target, scene, ids, self._roster.selector, start_drafters, monitor, prompt)
            del prompt
            rounds = speculate(self.target.stack, scene.cache, logits, scene.layout.shift, sampler, policy, monitor)
            try:
                for verdict in rounds:
                    piece = transcript.add(verdict)
                    with suppress(Cancelled) if verdict.finish_reason else nullcontext():  # too late to cancel
                        monitor.report("decode", len(transcript.tokens), sampler.max_new_tokens)
                    if piece:
                        paused = monitor.now()
                        yield piece
                        transcript.reader_seconds += monitor.now() - paused
            finally:
                scene.held = (ids + transcript.tokens)[: len(ids) + max(len(transcript.tokens) - 1, 0)]
                if transcript.tokens:
                    deliver(transcript.answer(policy, reused))


def _reserve(context: DraftContext) -> None:
    context.cache.reserve(len(context.ids) + context.sampler.max_new_tokens + MAX_DRAFT_SIZE + SCRATCH_ROWS)


class Transcript:
    """Gathers verdicts into an answer."""

    def __init__(self, target: Vlm, scene: Prefix, context: DraftContext) -> None:
        self._backend, self._scene, self._context = target.stack.backend, scene, context
        self._lossy = (*target.lossy, *scene.redundancy.lossy)
        self._text = Detokenizer(target.tokenizer)
        self._verdicts: list[Verdict] = []
        self._first = self._last = 0.0
        self.tokens: list[int] = []
        self.reader_seconds = 0.0  # spent by whoever reads the stream: no part of decoding

    def add(self, verdict: Verdict) -> str:
        self._verdicts.append(verdict)
        self.tokens += verdict.tokens
        self.tick()
        return self._text.piece(self.tokens, final=verdict.finish_reason is not None)

    def tick(self) -> None:
        """Decoding lasts from the first of these to the last."""
        self._last = self._context.monitor.now() - self.reader_seconds
        self._first = self._first or self._last

    def stats(self, drafter: str, schedule: str, reused: int, kept: int) -> Stats:
        context, monitor, verdicts = self._context, self._context.monitor, self._verdicts
        return Stats(
            drafter=drafter,
            schedule=schedule,
            backend=self._backend,
            seed=context.sampler.seed,
            prompt_tokens=len(context.ids),
            reused_tokens=reused,
            visual_tokens=context.layout.visual_tokens,
            kept_visual_tokens=kept,
            new_tokens=len(self.tokens),
            target_passes=len(verdicts[1:]),
            drafted_tokens=sum(verdict.drafted for verdict in verdicts),
            accepted_tokens=sum(verdict.accepted for verdict in verdicts),
            read_seconds=monitor.seconds("read"),
            vision_seconds=monitor.seconds("vision"),
            prefill_seconds=monitor.seconds("prefill"),
            first_token_seconds=self._first,
            decode_seconds=self._last - self._first,
            total_seconds=self._last,
            encoded_frames=monitor.encoded_frames,
            lossy=self._lossy,
        )

    def answer(self, policy: DraftPolicy, reused: int) -> Answer:
        context, verdicts = self._context, self._verdicts
        drafter, schedule = policy.choice
        saw_video = drafter not in ("none", "lookup") and context.layout.visual_tokens
        kept = context.layout.visual_tokens - int((~context.keep()).sum()) if saw_video else 0
        return Answer(
            text=self._text.text,
            token_ids=self.tokens,
            finish_reason=verdicts[-1].finish_reason or "cancelled",
            stats=self.stats(drafter, schedule, reused, kept),
            drafted=[index < verdict.accepted for verdict in verdicts for index in range(len(verdict.tokens))],
            gaps=[gap for verdict in verdicts for gap in verdict.gaps],
            kept=self._scene.kept_patches().tolist() if saw_video else None,
            timeline=sorted(context.monitor.timeline, key=lambda span: span.start),
        )
