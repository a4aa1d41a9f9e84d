"""The `self` drafter: the target, attending only to the kept rows of its own cache.

It shares the weights and the cache and needs no prefill. It gains where reading a long cache is a
large part of a step.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parallelvlm import ops
from parallelvlm.drafters.device import continuation
from parallelvlm.drafters.protocol import Brief
from parallelvlm.options import MAX_DRAFT_SIZE
from parallelvlm.stack import Ids, TextStack

# Its own rows go at the far end of the cache, clear of those that the target may be writing.
SCRATCH_ROWS = 2 * MAX_DRAFT_SIZE + 1


class SelfWriter:
    name = "self"
    reads_target_cache = True

    def __init__(self, stack: TextStack) -> None:
        self._stack, self.device = stack, stack.device

    def prepare(self, brief: Brief, checkpoint: Callable[[], None]) -> None:
        self._brief = brief

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        brief, end = self._brief, self._brief.footage.end
        verified = len(brief.ids) + committed - 1  # the target has rows for all but the anchor
        seen = torch.cat([brief.keep()[:end].nonzero()[:, 0], torch.arange(end, verified)])
        view = brief.cache.view(ops.to_device(seen, self.device), brief.cache.capacity - SCRATCH_ROWS)

        def extend(ids: Ids) -> Tensor:
            return self._stack.extend(ids, verified + view.length - view.base + brief.footage.shift, view)

        yield from continuation(self._stack, extend, answer[committed - 1 :], answer, brief.sampler)
