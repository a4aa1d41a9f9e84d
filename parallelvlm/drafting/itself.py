"""The `self` drafter: the target, attending only to the kept rows of its own cache.

It shares the weights and the cache and needs no prefill. It gains where reading a long cache is a
large part of a step.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parallelvlm.drafting.device import continuation
from parallelvlm.drafting.protocol import DraftContext
from parallelvlm.options import MAX_DRAFT_SIZE
from parallelvlm.runtime import ops
from parallelvlm.runtime.stack import Ids, TextStack

# Its own rows go at the far end of the cache, clear of those that the target may be writing.
SCRATCH_ROWS = 2 * MAX_DRAFT_SIZE + 1


class SelfWriter:
    name = "self"
    reads_target_cache = True

    def __init__(self, stack: TextStack) -> None:
        self._stack, self.device = stack, stack.device

    def prepare(self, context: DraftContext, checkpoint: Callable[[], None]) -> None:
        self._context = context

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        context, end = self._context, self._context.layout.end
        verified = len(context.ids) + committed - 1  # the target has rows for all but the anchor
        seen = torch.cat([context.keep()[:end].nonzero()[:, 0], torch.arange(end, verified)])
        view = context.cache.view(ops.to_device(seen, self.device), context.cache.capacity - SCRATCH_ROWS)

        def extend(ids: Ids) -> Tensor:
            return self._stack.extend(ids, verified + view.length - view.base + context.layout.shift, view)

        yield from continuation(self._stack, extend, answer[committed - 1 :], answer, context.sampler)
