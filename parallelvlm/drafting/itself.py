"""The `self` drafter: the target, attending only to the kept rows of its own cache.

It shares the weights and the cache and needs no prefill. It gains where reading a long cache is a
large part of a step.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from parallelvlm.drafting.chain import ChainCosts, ChainDrafter, PrefillTimes, crowding, pruned_share
from parallelvlm.drafting.device import continuation
from parallelvlm.drafting.protocol import DraftContext
from parallelvlm.models import Vlm
from parallelvlm.options import MAX_DRAFT_SIZE
from parallelvlm.runtime import ops
from parallelvlm.runtime.cache import KVCache
from parallelvlm.runtime.stack import Ids

SCRATCH_ROWS = 2 * MAX_DRAFT_SIZE + 1  # clear of the rows that the target may be writing


def scratch_view(
    context: DraftContext, committed: int, device: torch.device, pruned: bool = True
) -> tuple[KVCache, int]:
    """The target's cache, for a drafter that writes at its far end; and what to add to a slot for its position."""
    end, verified = context.layout.end, len(context.ids) + committed - 1  # the target has rows for all but the anchor
    video = context.keep()[:end].nonzero()[:, 0] if pruned else torch.arange(end)
    seen, base = torch.cat([video, torch.arange(end, verified)]), context.cache.capacity - SCRATCH_ROWS
    return context.cache.view(ops.to_device(seen, device), base), verified + context.layout.shift - base


class SelfDrafter(ChainDrafter):
    name, agreement, scratch_rows = "self", 0.85, SCRATCH_ROWS

    def __init__(self, target: Vlm, context: DraftContext) -> None:
        super().__init__(target.stack.device, context)
        self._target = target

    def estimate(self, times: PrefillTimes, step_seconds: float) -> ChainCosts:
        target = self._target
        can_overlap = not target.lock.needed and target.ranks.count == 1  # it runs the target's modules
        return ChainCosts(pruned_share(target.stack, self.context), crowding(self.device, self.device), 0, can_overlap)

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        context, stack = self.context, self._target.stack
        view, shift = scratch_view(context, committed, self.device)

        def extend(ids: Ids) -> Tensor:
            return stack.extend(ids, view.length + shift, view)

        yield from continuation(stack, extend, answer[committed - 1 :], answer, context.sampler)
