"""One answer from start to end: prefill, the loop, text, and figures."""

import secrets
import warnings
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial

from torch import Tensor

from parallelvlm.control import Pilot
from parallelvlm.draft_models import DraftModels
from parallelvlm.drafters import Brief
from parallelvlm.drafters.itself import SCRATCH_ROWS
from parallelvlm.errors import Cancelled, OptionError, memory_advice
from parallelvlm.lru import LruCache
from parallelvlm.models import Footage, Vlm
from parallelvlm.options import MAX_DRAFT_SIZE, DraftOptions, GenerationOptions, RedundancyOptions
from parallelvlm.prefill import prefill
from parallelvlm.prompt import Prompt
from parallelvlm.roster import Roster
from parallelvlm.sampling import Sampler
from parallelvlm.scene import Scene
from parallelvlm.speculate import Verdict, speculate
from parallelvlm.stats import Answer, Monitor, Stats
from parallelvlm.stream import Deliver, Detokenizer, Pieces
from parallelvlm.vision.redundancy import efficient_video_sampling

WHAT_TO_LOWER = "lower num_frames, max_pixels, max_new_tokens or prefill_cache_mb"


class Engine:
    def __init__(self, target: Vlm, models: DraftModels, options: DraftOptions, cache_bytes: float) -> None:
        self.target, self.models, self.options = target, models, options
        # Of scenes, and of encoded frames. A hook may do something else the next time, so with one nothing is reused.
        self.cache = LruCache(0 if target.hooks else cache_bytes)
        self._roster = Roster(target, models, options)

    def scene(self, footage: Footage, redundancy: RedundancyOptions) -> Scene:
        if redundancy.video_pruning_rate and not footage.grid:
            raise OptionError("video_pruning_rate needs a prompt with exactly one video, and no image")
        scene = self._roster.scene(footage)
        scene.redundancy = redundancy
        return scene

    def _encode(self, scene: Scene, monitor: Monitor) -> Prompt | None:
        """None if the scene's cache has the video already. EVS replaces the scene's footage by what it keeps."""
        footage = scene.footage
        if scene.prefilled or not footage.end:
            return None
        prompt = self.target.encode(footage, monitor, partial(monitor.report, "vision"), cache=self.cache)
        if not (rate := scene.redundancy.video_pruning_rate):
            return prompt
        with monitor.span("target", "vision"):
            keep = ~prompt.visual
            tokens = prompt.embeddings[prompt.visual].unflatten(0, (footage.frame_count, -1))
            keep[prompt.visual] = efficient_video_sampling(tokens, rate).flatten()
            scene.footage, scene.sight = footage.pruned(keep), None  # a shape head reads whole frames
            return replace(prompt.select(keep), frames=scene.footage.frames)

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

    def read(self, scene: Scene, brief: Brief) -> tuple[Tensor, int]:
        """`prefill`, for a caller that drafts for itself. The block drafter reads along, for the next question."""
        block = scene.block

        def start_drafters(_: float) -> None:
            if block:
                block.start(brief)

        prompt = self._encode(scene, brief.monitor)
        _reserve(brief)
        with closing(block) if block else nullcontext():
            return prefill(self.target, scene, brief.ids, self._roster.selector, start_drafters, brief.monitor, prompt)

    def answer(self, scene: Scene, ids: list[int], sampler: Sampler, monitor: Monitor, deliver: Deliver) -> Pieces:
        """Yields the text, and delivers the answer once it ends or is cancelled."""
        return self.target.turns.over(self._answer(scene, ids, sampler, monitor, deliver))

    def _answer(self, scene: Scene, ids: list[int], sampler: Sampler, monitor: Monitor, deliver: Deliver) -> Pieces:
        advice = memory_advice(f"answering a prompt of {len(ids)} tokens", WHAT_TO_LOWER)
        with advice, closing(self._roster.pilot(scene)) as pilot:
            prompt = self._encode(scene, monitor)
            ids = scene.footage.shorten(ids)
            brief = Brief(ids, sampler, scene.footage, scene.keep, scene.cache, monitor)
            transcript = Transcript(self.target, scene, brief)
            _reserve(brief)

            def start_drafters(hidden_seconds: float) -> None:
                self._roster.start(pilot, brief, scene, hidden_seconds)

            logits, reused = prefill(self.target, scene, ids, self._roster.selector, start_drafters, monitor, prompt)
            del prompt
            rounds = speculate(self.target.stack, scene.cache, logits, scene.footage.shift, sampler, pilot, monitor)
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
                    deliver(transcript.answer(pilot, reused))


def _reserve(brief: Brief) -> None:
    brief.cache.reserve(len(brief.ids) + brief.sampler.max_new_tokens + MAX_DRAFT_SIZE + SCRATCH_ROWS)


class Transcript:
    """Gathers verdicts into an answer."""

    def __init__(self, target: Vlm, scene: Scene, brief: Brief) -> None:
        self._backend, self._scene, self._brief = target.stack.backend, scene, brief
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
        self._last = self._brief.monitor.now() - self.reader_seconds
        self._first = self._first or self._last

    def stats(self, drafter: str, schedule: str, reused: int, kept: int) -> Stats:
        brief, monitor, verdicts = self._brief, self._brief.monitor, self._verdicts
        return Stats(
            drafter=drafter,
            schedule=schedule,
            backend=self._backend,
            seed=brief.sampler.seed,
            prompt_tokens=len(brief.ids),
            reused_tokens=reused,
            visual_tokens=brief.footage.visual_tokens,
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

    def answer(self, pilot: Pilot, reused: int) -> Answer:
        brief, verdicts = self._brief, self._verdicts
        drafter, schedule = pilot.choice
        saw_video = drafter not in ("none", "lookup") and brief.footage.visual_tokens
        kept = brief.footage.visual_tokens - int((~brief.keep()).sum()) if saw_video else 0
        return Answer(
            text=self._text.text,
            token_ids=self.tokens,
            finish_reason=verdicts[-1].finish_reason or "cancelled",
            stats=self.stats(drafter, schedule, reused, kept),
            drafted=[index < verdict.accepted for verdict in verdicts for index in range(len(verdict.tokens))],
            gaps=[gap for verdict in verdicts for gap in verdict.gaps],
            kept=self._scene.kept_patches().tolist() if saw_video else None,
            timeline=sorted(brief.monitor.timeline, key=lambda span: span.start),
        )
