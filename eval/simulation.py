"""Both schedules under ParallelVLM's own costs: the real loop and threads, with sleeps in place of models.

python -m parallelvlm.eval.simulation
"""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig

from parallelvlm.drafting import DraftContext
from parallelvlm.drafting.costs import PassCosts, Tally
from parallelvlm.drafting.policy import Chain, DraftPolicy
from parallelvlm.drafting.registry import AGREEMENT
from parallelvlm.engine.sampling import Sampler
from parallelvlm.engine.speculate import speculate
from parallelvlm.eval.tables import table
from parallelvlm.options import DraftOptions, GenerationOptions
from parallelvlm.runtime.cache import KVCache
from parallelvlm.stats import Monitor

PASS_SECONDS, STEP_SECONDS, PAPER_AGREEMENT = 0.420, 0.047, 0.87  # LLaVA-OneVision 72B and 7B
PACE = 0.25  # of real time
TOKENS = 1000
LOGITS = torch.tensor([[1.0, 0.0]])


@dataclass
class SleepingTarget:
    """Its token is always 0."""

    seconds: Callable[[int], float]  # for a pass, by rows
    sleep: Callable[[float], None] = time.sleep
    queues = False

    def keep_path(self, cache: KVCache, start: int, rows: Sequence[int]) -> None:
        cache.keep_path(start, rows)

    def step(self, ids: Sequence[int], *_: object) -> Tensor:
        self.sleep(self.seconds(len(ids)))
        return LOGITS.expand(len(ids), -1)


@dataclass
class SleepingWriter:
    """Right or wrong at each place of the answer by a seeded draw, the same under every schedule."""

    seconds: float
    agreement: float
    sleep: Callable[[float], None] = time.sleep
    name: str = "small"
    reads_target_cache: bool = True
    device = torch.device("cpu")

    def prepare(self, context: DraftContext, checkpoint: Callable[[], None]) -> None:
        chance = random.Random(0)
        self._tokens = [int(chance.random() >= self.agreement) for _ in range(context.sampler.max_new_tokens)]

    def write(self, answer: list[int], committed: int) -> Iterator[int]:
        for token in self._tokens[len(answer) :]:
            self.sleep(self.seconds)
            yield token


def simulate(
    target: SleepingTarget,
    writer: SleepingWriter,
    options: DraftOptions,
    tokens: int,
    monitor: Monitor,
    crowding: float = 1,
) -> tuple[float, DraftPolicy]:
    """The speed as a multiple of plain decoding's. A `crowding` of 1 puts the drafter on a device of its own."""
    sampler, cache = Sampler(GenerationConfig(), GenerationOptions(tokens), [0], None, 2), KVCache([])
    costs, step = PassCosts({rows: target.seconds(rows) for rows in (1, 2, 4, 8, 16)}), target.seconds(1)
    with closing(DraftPolicy(options, costs)) as policy:
        context = DraftContext([0], sampler, cast(Any, None), cast(Any, None), cache, monitor)
        policy.start(context, {}, [Chain(writer, Tally(AGREEMENT["small"]), writer.seconds / step, crowding)])
        began = monitor.now()
        for _ in speculate(cast(Any, target), cache, LOGITS, 0, sampler, policy, monitor):
            pass
        return (tokens - 1) * step / (monitor.now() - began), policy


def main() -> None:
    def speed(options: DraftOptions) -> tuple[float, DraftPolicy]:
        target, writer = (
            SleepingTarget(lambda _: PASS_SECONDS * PACE),
            SleepingWriter(STEP_SECONDS * PACE, PAPER_AGREEMENT),
        )
        return simulate(target, writer, options, TOKENS, Monitor())

    sizes, schedules = range(5, 13), ("sequential", "overlapped")
    settings = [DraftOptions("small", draft_size=size, schedule=schedule) for schedule in schedules for size in sizes]
    with ThreadPoolExecutor(len(settings) + 1) as pool:  # they only sleep, so they can all run at once
        *fixed, (tuned, policy) = pool.map(speed, [*settings, DraftOptions("auto")])
    rows = [[rate for rate, _ in fixed[first : first + len(sizes)]] for first in (0, len(sizes))]
    cells = ([name, *(f"{rate:.2f}" for rate in row)] for name, row in zip(schedules, rows, strict=True))
    print(table(["window", *map(str, sizes)], cells))
    print(
        f"\nSimulated speed over plain decoding. Best overlapped / best sequential: {max(rows[1]) / max(rows[0]):.2f}."
    )
    print(f"auto reaches {tuned:.2f}, mostly {policy.choice[1]}.")


if __name__ == "__main__":
    main()
