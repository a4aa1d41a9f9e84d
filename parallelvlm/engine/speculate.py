"""The one draft-verify-commit loop, and the one rule for what is emitted."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from parallelvlm.drafting import DeviceDraft, Draft, Listener
from parallelvlm.engine.device_sampling import DeviceSampler, Pick
from parallelvlm.engine.sampling import Sampler
from parallelvlm.runtime import ops
from parallelvlm.runtime.cache import KVCache
from parallelvlm.runtime.stack import Tap, TextStack
from parallelvlm.stats import Monitor


class Picker(Protocol):
    """The rules of an answer: a `Sampler`, or a form's `ConstrainedSampler`."""

    max_new_tokens: int

    def pick(self, logits: Tensor, answer: Sequence[int]) -> tuple[int, float]: ...
    def finish_reason(self, answer: Sequence[int]) -> str | None: ...


class Proposer(Protocol):
    """Where drafts come from: a `DraftPolicy`, or a form's `ConstrainedSampler`."""

    @property
    def listener(self) -> Listener | None: ...
    def propose(self, room: int) -> Draft | DeviceDraft: ...
    def commit(self, tokens: Sequence[int], rows: int, seconds: float) -> None: ...


class Verdict(NamedTuple):
    tokens: list[int]  # to emit
    gaps: list[float]  # each one's lead over the runner-up
    rows: list[int]  # the row that each was picked from: the anchor's, then a path of the draft
    drafted: int  # the size of the draft
    accepted: int  # how many of `tokens` were in it: all but the last, or all if the answer ends on one
    finish_reason: str | None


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


class Pass(NamedTuple):
    """A pass of the target, which may still be running."""

    logits: Tensor  # [rows, vocabulary]
    ids: Tensor  # [rows]: the anchor, then the draft
    mask: Tensor | None  # [rows, rows]: each row's path; None for a chain


def verify(
    stack: TextStack, cache: KVCache, anchor: int, position: int, draft: Draft | DeviceDraft, tap: Tap | None
) -> Pass:
    """Logits for the anchor and for each drafted token."""
    mask: Tensor | None
    if isinstance(draft, DeviceDraft):
        ids, mask = draft.rows(anchor, stack.device)
        positions = position - 1 + mask.sum(1)[None]
    else:
        ids, mask = torch.tensor([anchor, *draft.tokens]), draft.mask()
        positions = position + torch.tensor([draft.depths()])
    return Pass(stack.step(ids, positions, cache, tap, mask), ids, mask)


def device_sampler(stack: TextStack, sampler: Picker) -> DeviceSampler | None:
    if stack.queues and isinstance(sampler, Sampler) and DeviceSampler.supports(sampler):
        return DeviceSampler(sampler, stack.device)
    return None


def fetch(verified: Pass, answer: list[int], picker: DeviceSampler | None) -> tuple[Tensor, Sequence[Pick | None]]:
    """The round's one wait: for each row's pick if the device can make them, and else for the logits."""
    if picker is None:
        return ops.to_host(verified.logits)[0], ()
    return verified.logits, picker.picks(*verified, answer)


def speculate(
    stack: TextStack, cache: KVCache, logits: Tensor, shift: int, sampler: Picker, policy: Proposer, monitor: Monitor
) -> Iterator[Verdict]:
    """Decodes on from the prefill's `logits`. A row's position is its cache slot plus `shift`.

    Each verdict is yielded before any drafter hears of it, so no token waits for one. The cache then
    holds every token but the newest.
    """
    verdict, listener = accept(Draft(), logits, [], sampler), policy.listener
    answer, rows, seconds = list(verdict.tokens), 0, 0.0
    yield verdict
    picker = device_sampler(stack, sampler)
    while not verdict.finish_reason:
        policy.commit(verdict.tokens, rows, seconds)
        draft = policy.propose(room=sampler.max_new_tokens - len(answer) - 1)
        start, began = cache.length, monitor.now()
        with monitor.span("target", "verify"):
            verified = verify(stack, cache, answer[-1], start + shift, draft, listener.tap if listener else None)
            with monitor.span("target", "wait") if stack.queues else nullcontext():
                logits, picks = fetch(verified, answer, picker)
            draft = draft.read()
            verdict = accept(draft, logits, answer, sampler, picks)
            stack.keep_path(cache, start, verdict.rows)
            if listener:
                listener.verified(draft, verdict.rows)
        answer, rows, seconds = answer + verdict.tokens, len(draft) + 1, monitor.now() - began
        yield verdict
