"""A request's prefill, in chunks: the media that no prefix has, and then the text that no tail has."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from parallelvlm.answer import Progress
from parallelvlm.drafting import DraftContext
from parallelvlm.drafting.chain import PrefillTimes
from parallelvlm.drafting.history import AnswerHistory
from parallelvlm.drafting.listeners import ListenerTap, StateRecorder
from parallelvlm.drafting.policy import DraftPolicy
from parallelvlm.drafting.pruning import PruneScores, TokenScorer, prune
from parallelvlm.drafting.registry import DrafterRegistry
from parallelvlm.engine.prefix import BuiltPrefix, Match, PrefixCache, Tail
from parallelvlm.engine.request import Request
from parallelvlm.models import Vlm
from parallelvlm.models.encoding import Pause
from parallelvlm.runtime import ops
from parallelvlm.runtime.prompt import TEXT, Prompt
from parallelvlm.runtime.stack import Chunks
from parallelvlm.vision.redundancy import efficient_video_sampling

# A template may write the opening of an answer's turn in another way once that turn is old, as Qwen3.5's does.
# So recurrent layers get a checkpoint this many tokens before the end of a prompt.
TURN_OPENING_ROWS = 8
Prefill = Generator[Pause, None, Tensor]  # returns the logits after the prompt


@dataclass(frozen=True)
class Prefiller:
    target: Vlm
    drafters: DrafterRegistry
    prefixes: PrefixCache
    keep_ratio: float
    selector: str
    always_scores: bool  # even if no drafter needs that
    visual_taps: Sequence[int]  # the layers whose visual rows are saved with each prefix, for a shape head
    others_wait: Callable[[], bool]

    def run(self, request: Request) -> Prefill:
        if request.has_frames:
            match = self._match_shorter_prefix(request)
            patience, own_cache, _ = request.handling
            if not own_cache:
                self.prefixes.recent.stretch(0)  # a video that was kept past the bound makes way for this one
            prompt = yield from self.target.encode(
                request.layout,
                request.timer,
                start=match.length if match else 0,
                cache=own_cache or self.prefixes.recent,
                others_wait=lambda: bool(patience) or self.others_wait(),  # a question may come at any moment
            )
            logits = yield from self._build_prefix(request, _without_redundant_tokens(request, prompt), match)
        else:
            self.resume(request)
        if text := request.unwritten:
            chunks = self.target.stack.prefill_text(text, request.state, ListenerTap(request.listeners))
            logits = yield from self._timed(request, chunks)
        yield from self.score_choices(request, logits)
        return logits

    def resume(self, request: Request) -> None:
        """Gives the request its built prefix, and a copy of the longest run of its text that is known."""
        if request.policy:
            return
        prefix = request.prefix
        if not prefix.built:  # the prompt is text alone
            nothing = self.target.stack.new_state().snapshot()
            prefix.built = BuiltPrefix(request.layout, nothing, Tail([], nothing), request.layout.frames == TEXT)
        built = prefix.built
        request.layout, request.ids = built.layout, built.layout.shorten(request.ids)
        limit = built.layout.end if request.listeners else len(request.ids) - 1  # the last row gives the logits
        self._start(request, prefix.match(request.ids[:limit]), built.keep, built.drafters).start(built.times)

    def score_choices(self, request: Request, logits: Tensor) -> Generator[None, None, None]:
        if choices := request.choices:
            yield from request.timer.timed("target", "prefill", choices.score(logits, self.target.stack, request.state))

    def _match_shorter_prefix(self, request: Request) -> Match | None:
        """What an earlier turn left, up to the first medium that it did not have."""
        shorter = self.prefixes.longest_before(request.prefix_key)
        if not (shorter and shorter.built):
            return None
        end = shorter.built.layout.end
        first_new = next(medium for medium in request.layout.media if medium.end > end)
        # Text before a medium would run in 8 bits, and a tail's ran exactly. Reuse must change no token.
        limit = end if self.target.stack.rounds_prefill else int(first_new.rows[0])
        return shorter.match(request.ids[:limit])

    def _build_prefix(self, request: Request, prompt: Prompt, match: Match | None) -> Prefill:
        """Prefills the media with the first question, which pruning needs. Drafters start once the scores are in."""
        stack, layout, timer = self.target.stack, request.layout, request.timer
        keep = layout.frames == TEXT
        if match:
            decided = match.prefix.layout.end
            keep[:decided] = match.prefix.keep[:decided]
        drafters: dict[str, Any] = {}
        policy = self._start(request, match, keep, drafters)
        policy.encoded(prompt)
        request.state.mark(layout.end)

        # Evenly spaced rows cost nothing, and serve a later request that drafts in another way.
        selector = self.selector if self.always_scores or policy.needs_scores else "even"
        prunes = self.always_scores or self.drafters.seeing_video
        scorer = TokenScorer(stack, prompt, request.state, selector) if prunes else None
        recorder = StateRecorder(self.visual_taps if layout.grid else ())  # a shape head reads whole frames
        listen = ListenerTap([*request.listeners, recorder])
        scores: PruneScores | None = None
        times = PrefillTimes()

        def tap(layer: int, hidden: Tensor) -> None:
            nonlocal scores, times
            if scorer and not scores and (scores := scorer(layer, hidden)):
                keep[request.reused :][prompt.visual] = prune(scores, self.keep_ratio)
                elapsed = timer.seconds("prefill")
                times = PrefillTimes(timer.seconds("vision"), elapsed * len(stack.layers) / max(layer, 1))
                policy.start(times._replace(remaining=times.prefill - elapsed))
            listen(layer, hidden)

        if not scorer:
            policy.start(times)
        ends = [medium.end - request.reused for medium in layout.media]
        logits = yield from self._timed(request, stack.prefill(prompt, request.state, tap, ends))
        request.sampler.check_finite(logits[0])  # else the question's NaN could be in the rows that others will share

        snapshot = request.state.split(layout.end)
        visual_states = recorder.states()[prompt.visual] if recorder.taps else None
        request.prefix.built = BuiltPrefix(
            layout, snapshot, tail_of(request), keep, drafters, scores, times, visual_states
        )
        return logits

    def _start(self, request: Request, match: Match | None, keep: Tensor, shared: dict[str, Any]) -> DraftPolicy:
        """Gives the request its state and its drafters, which go on from the `match`."""
        state = self.target.stack.new_state(match.prefix.snapshot if match else None, request.layout.shift)
        if match:
            state.restore(match.tail.snapshot, match.length)
            state.mark(match.known)  # two prompts have parted here, so a third may well do
        state.mark(len(request.ids) - TURN_OPENING_ROWS)
        request.state, request.reused = state, state.length
        context = DraftContext(
            request.ids,
            request.sampler,
            request.timer,
            request.layout,
            state,
            self.keep_ratio,
            keep,
            shared,
            saved=match.tail.drafters if match else {},
            reused=request.reused,
            history=self.drafters.history if self.prefixes.recent.limit else AnswerHistory(),
            prediction=request.handling.prediction,
        )
        policy = request.policy = self.drafters.policy(context, drafts=bool(request.picker) and not request.proposer)
        request.proposer = request.proposer or policy
        request.listeners = [*request.listeners, *policy.listeners]
        return policy

    def _timed(self, request: Request, chunks: Chunks) -> Prefill:
        """Times the chunks, each to the end of its work on the device, and reports each finished layer."""
        stack, reported = self.target.stack, 0
        while True:
            with request.timer.span("target", "prefill"):
                try:
                    done = next(chunks)
                except StopIteration as end:
                    logits: Tensor = end.value
                    return logits
                finally:
                    ops.synchronize(stack.device)
            yield Progress("prefill", done, len(stack.layers)) if done > reported else None
            reported = done


def _without_redundant_tokens(request: Request, prompt: Prompt) -> Prompt:
    """With `video_pruning_rate`, EVS replaces the request's layout and ids by what it keeps."""
    if not (rate := request.redundancy.video_pruning_rate):
        return prompt
    with request.timer.span("target", "vision"):
        keep = ~prompt.visual
        tokens = prompt.embeddings[prompt.visual].unflatten(0, (request.layout.frame_count, -1))
        keep[prompt.visual] = efficient_video_sampling(tokens, rate).flatten()
        request.layout = request.layout.pruned(keep)
        request.ids = request.layout.shorten(request.ids)
        return replace(prompt.select(keep), frames=request.layout.frames)


def tail_of(request: Request) -> Tail:
    """All that it has computed after its prefix."""
    assert request.policy
    ids = (request.ids + request.tokens)[request.layout.end : request.state.length]
    return Tail(ids, request.state.snapshot(), request.policy.save())
