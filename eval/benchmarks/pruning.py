"""How often a small drafter picks the target's next token, by selector and keep ratio."""

import argparse
from collections import Counter, defaultdict
from itertools import product

import numpy as np
import torch
from torch import Tensor

from parallelvlm.console.terminal import note
from parallelvlm.drafting.pruning import PruneScores, TokenScorer, prune
from parallelvlm.drafting.registry import open_draft_models
from parallelvlm.drafting.source import DraftSource
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.models import Vlm
from parallelvlm.options import QUESTION, SELECTORS
from parallelvlm.runtime.prompt import Prompt
from parallelvlm.runtime.stack import TextStack, run_to_end
from parallelvlm.runtime.state import SequenceState
from parallelvlm.system.timer import Timer

RATIOS = (0, 0.05, 0.1, 0.25, 0.5, 1)
SPREAD_RATIO = 0.1  # at which the table shows where in the video the kept tokens are


def state_for(model: Vlm, prompt: Prompt) -> SequenceState:
    """An empty one, in which text will follow the prompt's last position."""
    return model.stack.new_state(shift=int(prompt.positions.max()) + 1 - len(prompt.ids))


def scored_prefill(stack: TextStack, prompt: Prompt, state: SequenceState) -> tuple[dict[str, PruneScores], Tensor]:
    """Returns each selector's scores for the visual tokens, and the logits after the prompt."""
    scorers = {selector: TokenScorer(stack, prompt, state, selector) for selector in SELECTORS}
    scores: dict[str, PruneScores] = {}

    def tap(layer: int, hidden: Tensor) -> None:
        scores.update({selector: found for selector, scorer in scorers.items() if (found := scorer(layer, hidden))})

    logits = run_to_end(stack.prefill(prompt, state, tap))
    return scores, logits


def scores_and_answer(target: Vlm, prompt: Prompt, tokens: int) -> tuple[dict[str, PruneScores], list[int]]:
    """Returns those scores, and the target's greedy answer."""
    stack = target.stack
    state = state_for(target, prompt)
    scores, logits = scored_prefill(stack, prompt, state)
    answer = [int(logits.argmax())]
    while len(answer) < tokens and answer[-1] != target.tokenizer.eos_token_id:
        answer.append(int(stack.extend(answer[-1:], state).argmax()))
    return scores, answer


def agreement(small: Vlm, prompt: Prompt, kept: Tensor, answer: list[int]) -> int:
    """Counts the answer's tokens that the drafter picks, given the true ones before each."""
    keep = ~prompt.visual
    keep[prompt.visual] = kept
    pruned = prompt.select(keep)
    state = state_for(small, pruned)
    first = run_to_end(small.stack.prefill(pruned, state))
    rest = small.stack.step(answer, [state.begin(len(answer))])
    return int((torch.cat([first, rest])[:-1].argmax(-1).cpu() == torch.tensor(answer)).sum())


def run(arguments: argparse.Namespace) -> Report:
    videos = harness.load_videos(arguments)
    pool = ModelPool.from_arguments(arguments)
    load_drafter = open_draft_models(DraftSource(pool.checkpoint, pool.draft_model), "small")["small"]
    target = pool.checkpoint.load(pool.device, pool.dtype, precision=pool.precision)
    small = load_drafter(target)

    hits = Counter[tuple[str, float]]()
    quarters = defaultdict(list)  # by selector: for each video, the share of the kept tokens in each quarter
    tokens = 0
    for number, video in enumerate(videos, 1):
        note(f"video {number} of {len(videos)}")
        layout = target.layout(video, QUESTION, None)
        target_prompt, small_prompt = (run_to_end(model.encode(layout, Timer())) for model in (target, small))
        scores, answer = scores_and_answer(target, target_prompt, arguments.max_new_tokens)
        tokens += len(answer)
        for selector, ratio in product(SELECTORS, RATIOS):
            kept = prune(scores[selector], ratio)
            hits[selector, ratio] += agreement(small, small_prompt, kept, answer)
            if ratio == SPREAD_RATIO:
                quarters[selector].append([float(part.sum() / kept.sum()) for part in kept.tensor_split(4)])

    header = ["selector", *(f"keep {ratio:g}" for ratio in RATIOS), f"kept at {SPREAD_RATIO}, by quarter of the video"]
    rows = (
        [
            selector,
            *(f"{hits[selector, ratio] / tokens:.1%}" for ratio in RATIOS),
            " ".join(f"{share:.0%}" for share in np.mean(quarters[selector], 0)),
        ]
        for selector in SELECTORS
    )
    footer = f"Agreement over {tokens} tokens of {len(videos)} videos."
    return Report(pool.device, [Table.of(header, rows), footer])
