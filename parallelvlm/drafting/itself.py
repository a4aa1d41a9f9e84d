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
from parallelvlm.models import Vlm
from parallelvlm.options import MAX_DRAFT_SIZE

DEAREST_STEP = 0.8  # of a plain step: with a dearer one, its usual agreement cannot pay


class ScratchDrafter(ChainDrafter):
    """It goes on from the target's own state, which has every token but the anchor."""

    scratch_rows = 2 * MAX_DRAFT_SIZE + 1  # the anchor, a guess that is being verified, and a window beyond it

    def __init__(self, target: Vlm, context: DraftContext) -> None:
        super().__init__(target.stack.device, context)
        self._target = target

    def propose(self, size: int) -> Draft | DeviceDraft:
        """The scratch is taken here, since the drafter's thread may begin only after the target has moved on."""
        context = self.context
        seen = context.keep[: context.layout.end].nonzero()[:, 0] if self.is_pruned else None
        self._scratch = context.state.scratch(self.scratch_rows, seen)
        return super().propose(size)


class SelfDrafter(ScratchDrafter):
    name, agreement = "self", 0.85

    @classmethod
    def shared_model(cls, target: Vlm, models: Mapping[str, Any], by_name: bool) -> Vlm:
        return target

    def needs_scores(self, by_name: bool) -> bool:
        return by_name or pruned_share(self._target.stack, self.context) < DEAREST_STEP

    def estimate(self, times: PrefillTimes, step_seconds: float) -> ChainCosts:
        target = self._target
        can_overlap = not target.lock.needed and target.ranks.count == 1  # it runs the target's modules
        return ChainCosts(pruned_share(target.stack, self.context), crowding(self.device, self.device), 0, can_overlap)

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        stack = self._target.stack
        extend = partial(stack.extend, state=self._scratch)
        return continuation(stack, extend, answer[committed - 1 :], answer, self.context.sampler)
