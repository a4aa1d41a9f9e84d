"""Picks the target's token at every row of a pass on the device, so that a round fetches no logits."""

import math
from collections.abc import Sequence

import torch
import transformers as hf
from torch import Tensor

from parallelvlm.engine.penalties import CountPenalty, LogitBias
from parallelvlm.engine.sampling import Sampler
from parallelvlm.runtime import ops
from parallelvlm.runtime.finite import finite_rows
from parallelvlm.runtime.noise import gumbel
from parallelvlm.runtime.stack import TextStack

# Tokens that tie with the k-th best stay in, as in transformers, and in 16 bits ties are common.
TIED_CANDIDATES = 64
RULES = (
    LogitBias,
    CountPenalty,
    hf.RepetitionPenaltyLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
    hf.SuppressTokensAtBeginLogitsProcessor,  # it acts on the first token alone, which the host picks
)
Pick = tuple[int, float]  # a token, and its lead over the runner-up


class DeviceSampler:
    """`Sampler.pick` for all rows at once, queued behind the pass that makes their logits."""

    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        self._sampler, self._device = sampler, device
        self._suppressed: Tensor | None = None
        self._min_new_tokens = 0
        self._eos = self._tokens(sampler.eos)
        for rule in sampler.processors:
            if isinstance(rule, hf.SuppressTokensLogitsProcessor):
                self._suppressed = self._tokens(rule.suppress_tokens.tolist())
            if isinstance(rule, hf.MinLengthLogitsProcessor):
                self._min_new_tokens = rule.min_length - sampler.prompt_length

    def _tokens(self, ids: Sequence[int]) -> Tensor:
        """[vocabulary]: True at these ids."""
        vocabulary = torch.arange(self._sampler.vocabulary)
        return ops.to_device(torch.isin(vocabulary, torch.tensor(ids, dtype=torch.long)), self._device)

    @staticmethod
    def supports(sampler: Sampler) -> bool:
        """The other rules read the order of the tokens so far, or wait for the device."""
        waits = any(isinstance(warper, hf.EtaLogitsWarper) for warper in sampler.warpers)
        return all(isinstance(rule, RULES) for rule in sampler.processors) and not (waits or sampler.constraint)

    def read(self, tokens: Tensor, gaps: Tensor) -> list[Pick | None]:
        """What `queue` gave, once it is on the host. A row that is left to the host is None."""
        pairs = zip(tokens.tolist(), gaps.tolist(), strict=True)
        return [None if math.isnan(gap) else (token, gap * self._sampler.temperature) for token, gap in pairs]

    def queue(self, logits: Tensor, ids: Tensor, mask: Tensor | None, answer: Sequence[int]) -> tuple[Tensor, Tensor]:
        """`ids` [rows] are the anchor, which ends `answer`, and a draft; `mask` [rows, rows] has each row's path."""
        mask = torch.ones(len(ids), len(ids), dtype=torch.bool).tril() if mask is None else mask
        ids, mask = ops.to_device(ids, self._device), ops.to_device(mask, self._device)
        depths = mask.sum(1) - 1
        scores = logits.to(self._device, torch.float32, copy=True)
        is_finite = finite_rows(scores)  # the host raises for any other row, but only if the answer reaches it
        scores = self._processed(scores, ids, mask, depths, answer)
        tokens, gaps = _best(scores) if self._sampler.seed is None else self._sampled(scores, depths, len(answer))
        return tokens, gaps.where(is_finite, math.nan)

    def _sampled(self, scores: Tensor, depths: Tensor, written: int) -> tuple[Tensor, Tensor]:
        tokens, scores, too_many_ties = self._top_k(scores)
        scores = self._sampler.tempered(scores)
        for warper in self._sampler.warpers:
            scores = warper(None, scores)
        keys = [self._sampler.noise_key(written + depth) for depth in range(len(scores))]
        best, gaps = _best(scores + gumbel(ops.to_device(keys, self._device)[depths, None], tokens))
        return tokens.gather(1, best[:, None])[:, 0], gaps.masked_fill(too_many_ties, math.nan)

    def _processed(self, scores: Tensor, ids: Tensor, mask: Tensor, depths: Tensor, answer: Sequence[int]) -> Tensor:
        if bias := self._sampler.bias:
            scores = bias(None, scores)
        for penalty in self._sampler.penalties:
            earlier = ops.to_device(self._sampler.repeats(answer), self._device).expand(len(ids), -1)
            drafted = torch.where(mask, ids.clamp(max=scores.shape[1] - 1), ids[:1])
            scores = penalty(torch.cat([earlier, drafted], 1), scores)
        if count_penalty := self._sampler.count_penalty:
            written = torch.cat([ops.to_device(answer, self._device), ids[1:]]).expand(len(ids), -1)
            is_on_path = torch.cat([mask.new_ones(len(ids), len(answer)), mask[:, 1:]], 1)
            scores = count_penalty.after(written, scores, is_on_path)
        if len(answer) < self._min_new_tokens:
            too_soon = (len(answer) + depths < self._min_new_tokens)[:, None]
            scores = scores.masked_fill(too_soon & self._eos, -math.inf)
        return scores if self._suppressed is None else scores.masked_fill(self._suppressed, -math.inf)

    def _top_k(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Candidates in the order of their ids, as on the host; their scores; and the rows that have more of them."""
        vocabulary = scores.shape[1]
        top_k = self._sampler.top_k or vocabulary
        if top_k == vocabulary:
            tokens = torch.arange(vocabulary, device=self._device).expand_as(scores)
            return tokens, scores, scores.new_zeros(len(scores), dtype=torch.bool)
        best, tokens = scores.topk(min(top_k + TIED_CANDIDATES, vocabulary))
        least = best[:, top_k - 1 : top_k]
        tokens, order = tokens.sort()
        return tokens, best.masked_fill(best < least, -math.inf).gather(1, order), best[:, -1] == least[:, 0]


def _best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first best column, and its lead over the runner-up."""
    highest, best = scores.max(1)
    return best, highest - scores.scatter_(1, best[:, None], -math.inf).amax(1)


def device_sampler(stack: TextStack, picker: object) -> DeviceSampler | None:
    if stack.queues and isinstance(picker, Sampler) and DeviceSampler.supports(picker):
        return DeviceSampler(picker, stack.device)
    return None
