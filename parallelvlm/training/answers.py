"""Has the target answer many questions about one prefilled video at once, and records what a drafter learns from."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from parallelvlm.engine.sampling import Sampler
from parallelvlm.models import PromptLayout
from parallelvlm.runtime.cache import KVCache
from parallelvlm.runtime.prompt import TEXT
from parallelvlm.runtime.stack import Recorder, TextStack

TOP_TOKENS = 16
ANSWERS_AT_ONCE = 32  # enough rows that a pass is bound by arithmetic and not by memory


@dataclass
class Reply:
    tokens: list[int]  # from the end of the video on: the question, any opening, and then the answer
    sampler: Sampler
    blind: bool = False  # it is written with the visual rows hidden
    given: int = field(init=False)  # how many of them the target did not write
    slots: list[int] = field(default_factory=list)  # of its rows in the shared cache
    states: list[Tensor] = field(default_factory=list)  # the taps at each token but the last
    tops: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # best logits and ids, for each written token

    def __post_init__(self) -> None:
        self.given = len(self.tokens)


def answer_all(
    stack: TextStack, cache: KVCache, layout: PromptLayout, taps: Sequence[int], replies: list[Reply]
) -> None:
    """`cache` holds the prompt up to the end of the video. All replies share those rows."""
    cache.reserve(layout.end + sum(reply.given + reply.sampler.max_new_tokens for reply in replies))
    for blind in (False, True):
        shared = [row for row in range(layout.end) if not blind or layout.frames[row] == TEXT]
        waiting = deque(reply for reply in replies if reply.blind == blind)
        _write(stack, cache, shared, layout.end + layout.shift, taps, waiting)


def _write(
    stack: TextStack, cache: KVCache, shared: list[int], position: int, taps: Sequence[int], waiting: deque[Reply]
) -> None:
    live: list[Reply] = []
    while waiting or live:
        while waiting and len(live) < ANSWERS_AT_ONCE:
            live.append(waiting.popleft())
        fresh = [range(len(reply.slots), len(reply.tokens)) for reply in live]
        counts = torch.tensor([len(rows) for rows in fresh])
        row_owners = torch.repeat_interleave(counts)
        slot_owners = torch.repeat_interleave(torch.tensor([len(reply.slots) for reply in live]))
        seen = torch.tensor([*shared, *(slot for reply in live for slot in reply.slots)], dtype=torch.long)

        recorder = Recorder(taps)
        hidden = stack.forward(
            stack.embed([token for reply in live for token in reply.tokens[len(reply.slots) :]]),
            position + torch.tensor([[row for rows in fresh for row in rows]]),
            cache.view(seen.to(stack.device), cache.length),
            recorder,
            mask=row_owners[:, None] == torch.cat([slot_owners, row_owners]),
        )
        logits = stack.logits(hidden[counts.cumsum(0) - 1]).float().cpu()
        states = recorder.states().to("cpu", torch.bfloat16).split(counts.tolist())
        for reply, own_logits, own_states, *top in zip(live, logits, states, *logits.topk(TOP_TOKENS), strict=True):
            reply.slots += range(cache.length, cache.length + len(own_states))
            cache.length += len(own_states)
            reply.states.append(own_states)
            reply.tops.append((top[0], top[1]))
            reply.tokens.append(reply.sampler.pick(own_logits, reply.tokens[reply.given :])[0])
        live = [reply for reply in live if not reply.sampler.finish_reason(reply.tokens[reply.given :])]
