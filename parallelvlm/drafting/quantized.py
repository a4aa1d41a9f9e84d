"""The `quantized` drafter: a 4-bit copy of the target, which drafts on the target's own cache.

A step is bound by the bytes that it reads, and the copy has under a third of them. Where it errs, the
target's token is usually its runner-up, so that rides in the tree beside each token of the chain.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallelvlm.drafting.chain import ChainCosts, PrefillTimes, crowding
from parallelvlm.drafting.device import DeviceDraft
from parallelvlm.drafting.itself import ScratchDrafter
from parallelvlm.drafting.lookup import LookupDrafter
from parallelvlm.drafting.protocol import Draft, DraftContext
from parallelvlm.errors import OptionError, first_line
from parallelvlm.models import Vlm
from parallelvlm.runtime import ops
from parallelvlm.runtime.memory import Need
from parallelvlm.runtime.specs import Experts
from parallelvlm.runtime.stack import Ids, TextStack

PATIENCE = 8  # tokens; `auto` makes the copy only for an answer that has grown this long
MAKING_SECONDS = 0.1  # between two passes
PRUNING_PAYS = 0.3  # the share of its step that leaving out rows must save, to be worth the misses
RUNNER_UP = 0.75  # the share of its misses in which the runner-up is right
LOGIT_ERROR, PRUNED_LOGIT_ERROR = 0.4, 0.8  # how far its gap between two logits typically is from the target's
GUESSES, LEAST_GUESS = 3, 0.05  # the most that `lookup` adds to a pass of the copy, and their least chance
SUREST = 0.99


class RankedPick(NamedTuple):
    runner_up: int | None
    odds: float  # that the target agrees with the pick


class QuantizedDrafter(ScratchDrafter):
    name, agreement = "quantized", 0.83

    @classmethod
    def shared_model(cls, target: Vlm, models: Mapping[str, Any], by_name: bool) -> Vlm | None:
        copy, stack = target.int4, target.stack
        if by_name:
            if copy.obstacle:
                raise OptionError(f"the drafter quantized cannot serve this model: {copy.obstacle}")
            copy.is_pinned = True
            copy.advance()
            return target
        # With experts, each row that is verified reads more weights, which leaves too little to gain for the memory.
        has_experts = any(isinstance(layer.mlp, Experts) for layer in stack.spec.layers)
        is_quick = (copy.is_packed or stack.device.type == "cuda") and copy.size < 1 and not has_experts
        has_trained_drafter = any(name in models for name in ("block", "eagle", "mtp"))
        return target if is_quick and not has_trained_drafter and not copy.obstacle else None

    @classmethod
    def needs(cls, target: Vlm, model: Any, keep_ratio: float) -> list[Need]:
        """The copy makes way for a prompt, so its memory counts as free."""
        return [Need(target.stack.device, fixed=-target.int4.spare_bytes)]

    def __init__(self, target: Vlm, context: DraftContext) -> None:
        super().__init__(target, context)
        self._copy, stack = target.int4, target.stack
        whole, kept = (
            target.int4.size * stack.step_bytes + rows * stack.row_bytes for rows in (len(context.ids), self.kept_rows)
        )
        self.is_pruned = kept < (1 - PRUNING_PAYS) * whole
        self._step = (kept if self.is_pruned else whole) / (stack.step_bytes + len(context.ids) * stack.row_bytes)
        self._queues = stack.queues
        self._picks: dict[int, RankedPick] = {}  # by place in the answer
        self._runner_ups: list[Tensor] = []  # of the last window, if that stayed on the device
        self._least_chance, self._lookup = 0.0, LookupDrafter(target.family.placeholder_ids, context)

    def needs_scores(self, by_name: bool) -> bool:
        return self.is_pruned

    def estimate(self, times: PrefillTimes, step_seconds: float) -> ChainCosts:
        return ChainCosts(
            self._step, crowding(self.device, self.device), runner_up=RUNNER_UP, ends_its_tree=not self._queues
        )

    def prepare(self) -> bool:
        if not (self._copy.stack or self._copy.obstacle) and len(self._answer) >= PATIENCE and self._copy.fits:
            try:
                with self.context.timer.span("drafter", "quantize"):
                    self._copy.advance(MAKING_SECONDS)
            except (MemoryError, OSError, RuntimeError) as error:  # the answer can do without it
                self._copy.obstacle = first_line(error)
                message = f"the 4-bit drafter could not be made ({self._copy.obstacle}); going on without it"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._copy.stack is not None

    def propose_tree(self, depth: int, deepest: int, least_chance: float) -> Draft | DeviceDraft:
        self._least_chance = least_chance
        try:
            chain = self.propose(depth if self._queues else deepest)
        finally:
            self._least_chance = 0.0
        if isinstance(chain, DeviceDraft):
            return chain.with_siblings(torch.cat(self._runner_ups))

        def branches(reached: int) -> Iterator[tuple[int, float, int]]:
            if reached < len(chain):
                runner_up, odds = self._picks.get(len(self._answer) + reached, RankedPick(None, self.agreement))
                yield chain.tokens[reached], odds, reached + 1
                if runner_up is not None:
                    yield runner_up, (1 - odds) * RUNNER_UP, len(chain)  # nothing follows it

        return Draft.grow(0, branches, 2 * len(chain))

    def commit(self, tokens: Sequence[int]) -> None:
        super().commit(tokens)
        self._lookup.commit(tokens)

    def write(self, answer: list[int], committed: int) -> Iterator[int | Tensor]:
        self._runner_ups = []
        if not (stack := self._copy.stack):  # another engine has just taken its memory
            return iter(())
        return (self._queue if self._queues else self._write_on_host)(stack, answer, committed)

    def _queue(self, stack: TextStack, answer: list[int], committed: int) -> Iterator[Tensor]:
        sampler = self.context.sampler
        given: Ids = answer[committed - 1 :]
        repeats = ops.to_device(sampler.repeats(answer), self.device)
        for written in count(len(answer)):
            logits = stack.extend(given, self._scratch)[0]
            given, runner_up = sampler.guess(logits, written, repeats, count=2).chunk(2)
            repeats = torch.cat([repeats, given])
            self._runner_ups.append(runner_up)
            yield given

    def _write_on_host(self, stack: TextStack, answer: list[int], committed: int) -> Iterator[int]:
        """The copy decodes speculatively too: `lookup` guesses its next tokens, and each pass tries those guesses."""
        fresh = answer[committed - 1 :]
        chance = math.prod(self._picks[place].odds for place in range(committed, len(answer)))
        while chance >= self._least_chance:
            guesses = self._lookup.propose_after(answer[committed:], GUESSES).likelier_than(LEAST_GUESS)
            rows = guesses.after(fresh[1:])
            ids = [fresh[0], *rows.tokens]
            logits = stack.step(ids, [self._scratch.begin(len(ids), rows.mask())])
            self._lookup.scored(ids, logits)
            path = list(range(len(fresh)))
            while True:
                token, runner_up, gap = self.context.sampler.best_two(logits[path[-1]], answer)
                pick = self._picks[len(answer)] = RankedPick(runner_up, self._odds(gap))
                answer, fresh, chance = [*answer, token], [token], chance * pick.odds
                yield token
                if (row := rows.child(path[-1], token)) is None:
                    break
                path.append(row)
            if chance >= self._least_chance:
                self._scratch.commit(path)

    def _odds(self, gap: float) -> float:
        """That the target agrees with a pick that leads by this many logits."""
        return SUREST / (1 + math.exp(-gap / (PRUNED_LOGIT_ERROR if self.is_pruned else LOGIT_ERROR)))
