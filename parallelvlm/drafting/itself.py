"""The `self` drafter: the target, attending only to the kept rows of its own cache.

It shares the weights and the cache and needs no prefill. It gains where reading a long cache is a
large part of a step.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from parallelvlm.drafting.chain import ChainCosts, ChainDrafter, PrefillTimes, crowding, pruned_share
from parallelvlm.drafting.device import DeviceDraft, continuation
from parallelvlm.drafting.protocol import Draft, DraftContext
from parallelvlm.models import PromptLayout, Vlm
from parallelvlm.options import MAX_DRAFT_SIZE
from parallelvlm.runtime.prompt import TEXT

DEAREST_STEP = 0.8  # of a plain step: with a dearer one, its usual agreement cannot pay


def pruned_labels(layout: PromptLayout, keep_ratio: float) -> Tensor:
    """[rows up to the end of the video]: the text between its frames, if that outnumbers the kept visual rows."""
    is_text = layout.frames[: layout.end] == TEXT
    labels = is_text & ((~is_text).cumsum(0) > 0)
    return labels & bool(layout.grid and keep_ratio < 1 and labels.sum() > keep_ratio * layout.visual_tokens)


class ScratchDrafter(ChainDrafter):
    """It goes on from the target's own state, which has every token but the anchor."""

    scratch_rows = 2 * MAX_DRAFT_SIZE + 1  # the anchor, a guess that is being verified, and a window beyond it

    def __init__(self, target: Vlm, context: DraftContext) -> None:
        super().__init__(target.stack.device, context)
        self._target, self._labels = target, pruned_labels(context.layout, context.keep_ratio)
        self.kept_rows = context.kept_rows - int(self._labels.sum())

    def propose(self, size: int) -> Draft | DeviceDraft:
        """The scratch is taken here, since the drafter's thread may begin only after the target has moved on."""
        context = self.context
        seen = (context.keep[: context.layout.end] & ~self._labels).nonzero()[:, 0] if self.is_pruned else None
        self._scratch = context.state.scratch(self.scratch_rows, seen)
        return super().propose(size)


class SelfDrafter(ScratchDrafter):
    name, agreement = "self", 0.85

    @classmethod
    def shared_model(cls, target: Vlm, models: Mapping[str, Any], by_name: bool) -> Vlm:
        return target

    @property
    def _step(self) -> float:
        return pruned_share(self._target.stack, self.kept_rows, len(self.context.ids))

    def needs_scores(self, by_name: bool) -> bool:
        return by_name or self._step < DEAREST_STEP

    def estimate(self, times: PrefillTimes, step_seconds: float) -> ChainCosts:
        target = self._target
        can_overlap = not target.lock.needed and target.ranks.count == 1  # it runs the target's modules
        return ChainCosts(self._step, crowding(self.device, self.device), 0, can_overlap)

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        stack = self._target.stack
        extend = partial(stack.extend, state=self._scratch)
        return continuation(stack, extend, answer[committed - 1 :], answer, self.context.sampler)
