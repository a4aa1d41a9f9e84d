"""The one rule for what is emitted."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from parallelvlm.answer import Logprob
from parallelvlm.drafting import Draft
from parallelvlm.engine.device_sampling import Pick
from parallelvlm.runtime import ops
from parallelvlm.runtime.finite import NonFiniteLogits


class Picker(Protocol):
    """The rules of an answer: a `Sampler`, or one that is built on a `Sampler`."""

    max_new_tokens: int

    def pick(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, float]: ...
    def finish_reason(self, answer: Sequence[int]) -> str | None: ...


class Verdict(NamedTuple):
    tokens: list[int]  # to emit
    gaps: list[float]  # each one's lead over the runner-up
    rows: list[int]  # the row that each was picked from: the anchor's, then a path of the draft
    drafted: int  # the size of the draft
    accepted: int  # how many of `tokens` were in it: all but the last, or all if the answer ends on one
    finish_reason: str | None
    logprobs: Sequence[Logprob] = ()  # for each token, if they were asked for

    def with_logprobs(self, logits: Tensor, rivals: int | None) -> "Verdict":
        """From the raw `logits` of its pass. Only the few that are wanted leave the device."""
        if rivals is None:
            return self
        every = logits[self.rows].float().log_softmax(1)
        best = every.topk(min(rivals, every.shape[1]))
        own, ids, values = (part.tolist() for part in ops.to_host(every[range(len(every)), self.tokens], *best[::-1]))
        if any(map(math.isnan, own)):  # `remove_invalid_values` lets a token be picked from such a row
            raise NonFiniteLogits.of(logits.dtype)
        tops = (list(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True))
        return self._replace(logprobs=list(map(Logprob, self.tokens, own, tops)))


def accept(
    draft: Draft, logits: Tensor, answer: list[int], sampler: Picker, picks: Sequence[Pick | None] = ()
) -> Verdict:
    """Picks the target's token at the anchor, and follows the draft for as long as it holds that same token.

    Every emitted token is the target's own pick, so no draft can change the answer, greedy or sampled.
    `picks` are those that the device has already made, by row.
    """
    tokens: list[int] = []
    gaps: list[float] = []
    rows = [0]
    while True:
        token, gap = (picks and picks[rows[-1]]) or sampler.pick(logits[rows[-1]], answer + tokens)
        tokens.append(token)
        gaps.append(gap)
        child, finish_reason = draft.child(rows[-1], token), sampler.finish_reason(answer + tokens)
        if child is None or finish_reason:
            return Verdict(tokens, gaps, rows, len(draft), len(tokens) - (child is None), finish_reason)
        rows.append(child)
