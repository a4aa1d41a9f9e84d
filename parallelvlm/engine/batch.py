"""One round of speculative decoding for a batch: each request proposes, one pass verifies, and each accepts."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from parallelvlm.drafting import DeviceDraft, Draft
from parallelvlm.drafting.costs import RowBudget
from parallelvlm.engine.accept import Verdict, accept
from parallelvlm.engine.constraints import constrain_draft
from parallelvlm.engine.device_sampling import Pick
from parallelvlm.engine.request import Request
from parallelvlm.runtime import ops
from parallelvlm.runtime.finite import NonFiniteLogits
from parallelvlm.runtime.stack import Recorder, TextStack, run_to_end


class Verified(NamedTuple):
    """One request's part of a pass."""

    logits: Tensor  # [rows, vocabulary]
    picks: Sequence[Pick | None]  # by row, those that the device has already made
    states: Sequence[Tensor]  # [rows, taps * width] for each of its listeners


Tree = tuple[Tensor, Tensor | None]  # the ids of an anchor and its draft, and their paths unless they are a chain
Pass = Callable[[TextStack, Sequence[Request]], list[Verified]]


def propose(stack: TextStack, request: Request, budget: RowBudget, may_draft: bool = True) -> None:
    """A drafter hears of a verdict only now, after the client could take it, so no token waits for a drafter."""
    assert request.proposer and request.picker and request.policy
    request.proposer.commit(*request.uncommitted)
    start = request.constraint_start(request.tokens)
    if request.choices and start == len(request.tokens):  # the thinking has just ended
        run_to_end(request.choices.score_after((request.tokens[-1],), stack, request.state))
    room = request.picker.max_new_tokens - len(request.tokens) - 1
    draft = request.proposer.propose(room, budget)
    if may_draft and start is not None and (constraint := request.sampler.constraint):
        size = min(room, budget.draft_size)
        tree = constrain_draft(draft.read(), constraint, request.tokens, request.policy.history, size)
        draft = request.policy.cut(tree, budget)
    request.draft = draft


def tree_of(draft: Draft | DeviceDraft, anchor: int, device: torch.device) -> Tree:
    if isinstance(draft, DeviceDraft):
        return draft.rows(anchor, device)
    return torch.tensor([anchor, *draft.tokens]), draft.mask()


def verify(stack: TextStack, batch: Sequence[Request]) -> list[Verified]:
    """One pass over every request's anchor and draft. It commits nothing, so it can be tried again."""
    trees = [tree_of(request.draft or Draft(), request.tokens[-1], stack.device) for request in batch]
    logits, states = _shared_pass(stack, batch, trees)
    fetched = _fetch(stack, batch, trees, logits)
    return [Verified(*each, own_states) for each, own_states in zip(fetched, states, strict=True)]


def prefill_together(stack: TextStack, batch: Sequence[Request]) -> list[Verified]:
    """The same over the few tokens of text that each request's state still lacks."""
    logits, states = _shared_pass(stack, batch, [(torch.tensor(request.unwritten), None) for request in batch])
    return [Verified(own[-1:], (), own_states) for own, own_states in zip(logits, states, strict=True)]


def _shared_pass(
    stack: TextStack, batch: Sequence[Request], trees: Sequence[Tree]
) -> tuple[Sequence[Tensor], list[list[Tensor]]]:
    """Each request's logits, and its states for each of its listeners."""
    taps = {tuple(listener.taps) for request in batch for listener in request.listeners}
    recorder = Recorder(sorted({layer for layers in taps for layer in layers}))
    segments = [request.state.begin(len(ids), mask) for request, (ids, mask) in zip(batch, trees, strict=True)]
    counts = [len(ids) for ids, _ in trees]
    logits = stack.step(ops.joined([ids for ids, _ in trees]), segments, recorder if taps else None).split(counts)
    states = {layers: recorder.states(layers).split(counts) for layers in taps}
    return logits, [
        [states[tuple(listener.taps)][index] for listener in request.listeners] for index, request in enumerate(batch)
    ]


def _fetch(
    stack: TextStack, batch: Sequence[Request], trees: Sequence[Tree], logits: Sequence[Tensor]
) -> list[tuple[Tensor, Sequence[Pick | None]]]:
    """The round's one wait: for each row's pick where the device can make them, and else for the logits."""
    queued = [
        request.device_sampler.queue(own, *tree, request.tokens) if request.device_sampler else (own,)
        for request, tree, own in zip(batch, trees, logits, strict=True)
    ]
    with ExitStack() as spans:
        for request in batch if stack.queues else ():
            spans.enter_context(request.timer.span("target", "wait"))
        arrived = iter(ops.to_host(*(tensor for tensors in queued for tensor in tensors)))
    return [
        (own, request.device_sampler.read(next(arrived), next(arrived)))
        if request.device_sampler
        else (next(arrived), ())
        for request, own in zip(batch, logits, strict=True)
    ]


def conclude(stack: TextStack, request: Request, verified: Verified) -> Verdict:
    """Accepts what the target agrees with, and commits those rows."""
    assert request.draft is not None and request.picker and request.policy
    draft, request.draft = request.draft.read(), None
    try:
        verdict = accept(draft, verified.logits, request.tokens, request.picker, verified.picks)
    except NonFiniteLogits:
        if not draft or request.proposer is not request.policy:  # any other proposer makes no wrong guess
            raise
        # The NaN may be a wrong guess's alone. It reaches the other rows through attention, as 0 times NaN is NaN.
        request.draft = Draft()
        return conclude(stack, request, *verify(stack, [request]))
    start = request.constraint_start(request.tokens + verdict.tokens)
    if request.choices and start:  # `propose` scores the choices, and needs a state that has not gone past their start
        verdict = _ending_at(start - len(request.tokens), verdict)
    verdict = verdict.with_logprobs(verified.logits, request.sampler.logprobs)
    request.policy.scored([request.tokens[-1], *draft.tokens], verified.logits)
    if start is not None:
        request.policy.history.trigrams.learn(request.tokens, verdict.tokens)
    request.state.commit(verdict.rows)
    for listener, states in zip(request.listeners, verified.states, strict=True):
        listener.observe(states)
        listener.verified(draft, verdict.rows)
    return verdict


def _ending_at(count: int, verdict: Verdict) -> Verdict:
    """The verdict as if the draft had held only so many tokens. A count outside the verdict leaves it whole."""
    if not 0 < count < len(verdict.tokens):
        return verdict
    return Verdict(verdict.tokens[:count], verdict.gaps[:count], verdict.rows[:count], verdict.drafted, count - 1, None)
