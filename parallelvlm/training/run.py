"""The second stage of training: from stored answers to a drafter. It resumes from what it finds on disk."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from parallelvlm.drafting.block.checkpoint import BlockCheckpoint
from parallelvlm.drafting.block.model import BlockModel
from parallelvlm.errors import ParallelVLMError, VideoError
from parallelvlm.models import Vlm
from parallelvlm.runtime import ops
from parallelvlm.system.storage import write_json
from parallelvlm.training.acceptance import TREE_SIZE, block_proposer, lookup_proposer, tokens_per_pass
from parallelvlm.training.budget import Budget
from parallelvlm.training.fit import Fit, Losses, drive, has_fast_bfloat16
from parallelvlm.training.learner import Learner
from parallelvlm.training.plan import RunPlan
from parallelvlm.training.records import FORMAT_VERSION, WEIGHTS, begin_state, recorded_state
from parallelvlm.training.relay import LiveTarget, relay_losses
from parallelvlm.training.shards import Example
from parallelvlm.training.speed import decode_speed_ups
from parallelvlm.training.teacher import Answers

CHECKED_ANSWERS = 24
FINAL_ANSWERS = 36
ANSWERS_A_VISIT = 80
TIMED_STEPS, OPTIMIZER = 6, 1.1  # a whole step over its forward and backward passes
TIMED_ANSWERS, TIMED_TOKENS, TIMED_METHODS = 4, 96, 4  # the last is their time in all, in plain answers
FEWEST_EPOCHS = 0.25  # a run that has time for less stops, since it could never be given more steps
RELAY_PACE = 0.2  # of the learning rate, in that stage


def train(target: Vlm, answers: Answers, out: Path, plan: RunPlan, budget: Budget, accelerator: Any) -> dict[str, Any]:
    """Writes the drafter to `out`, and returns the report with this run's timings, which are not stored."""
    (training, held_out), recipe = answers.read(), plan.network
    device, state = target.stack.device, out / "state"
    batch = recipe.batch_size * accelerator.num_processes
    settings = plan.settings | {
        "answers": len(training),
        "minutes": budget.minutes,
        "rendered": answers.is_rendered or None,
    }
    relay_steps = recipe.relay_steps
    if "videos" in (begun := recorded_state(state)) or not begun:  # optional in a state
        settings["videos"] = answers.digest
    learner = Learner(target, recipe, answers.taps, training)
    if plan.start:
        learner.start_from(plan.start)
    autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))

    usual_length = mean(len(example.anchors) for example in training)

    def weight(example: Example) -> float:
        """Counted alike, answers of a few tokens would drown out long ones. Counted by token, they would be lost."""
        return math.sqrt(len(example.anchors) / usual_length) / recipe.batch_size

    def share(order: Callable[[int], Sequence[Example]], step: int) -> Iterator[Example]:
        first = step * batch + accelerator.process_index * recipe.batch_size
        return (
            order(index // len(training))[index % len(training)] for index in range(first, first + recipe.batch_size)
        )

    @lru_cache(2)
    def shuffled(epoch: int) -> list[Example]:
        return random.Random(f"{recipe.seed} {epoch}").sample(training, len(training))

    def plain_losses(step: int) -> Iterator[Tensor]:
        for example in share(shuffled, step):
            with autocast():
                loss = learner.plain_loss(example)
            yield loss * weight(example)

    def check() -> str:
        proposer = block_proposer(learner.checkpoint().model(target.stack))
        return f"{tokens_per_pass(proposer, _some(held_out, CHECKED_ANSWERS)):.2f} tokens per pass on held-out answers"

    steps = max(1, round(recipe.epochs * len(training) / batch))
    if budget.minutes:  # the schedule needs the number of steps, and a resumed run needs the same number
        fewest = FEWEST_EPOCHS * min(steps, len(training) / batch)
        steps = int(begun.get("steps") or min(steps, _steps_within(budget, learner, plain_losses)))
        if steps < fewest and not begun:
            remedy = "run the same command again to train on them, or give more --minutes"
            raise ParallelVLMError(f"the answers are stored, but writing them left no time for training; {remedy}")
        settings |= {"scenes": len(answers.takes), "steps": steps}
    begin_state(state, target, settings, accelerator)
    fit, live = Fit(learner.network, accelerator, recipe.learning_rate, steps, state / WEIGHTS), None
    drive(fit, plain_losses, "training", check, budget.is_overrun)
    if relay_steps and fit.step == steps:
        live = LiveTarget(target, answers.taps, answers.video_of)

        @lru_cache(2)
        def by_scene(epoch: int) -> list[Example]:
            """Many answers from each scene in turn, since encoding a video costs more than a step does."""
            scenes: dict[str, list[Example]] = {}
            for example in shuffled(epoch):
                scenes.setdefault(example.scene, []).append(example)
            turns = range(0, max(map(len, scenes.values())), ANSWERS_A_VISIT)
            return [
                each for first in turns for scene in scenes.values() for each in scene[first : first + ANSWERS_A_VISIT]
            ]

        def live_losses(step: int) -> Iterator[Tensor]:
            for example in share(by_scene, step):
                assert live
                with autocast():
                    loss = torch.stack(list(relay_losses(learner, live, example, step))).sum()
                yield loss * weight(example)

        path = state / f"relay-{relay_steps}.safetensors"
        drive(
            Fit(learner.network, accelerator, recipe.learning_rate * RELAY_PACE, relay_steps, path),
            live_losses,
            "relay",
            must_stop=budget.is_overrun,
        )

    report: dict[str, Any] = {}
    if accelerator.is_main_process:
        learner.checkpoint().save(out)
        model = BlockCheckpoint.from_folder(out).model(target.stack)
        report = _report(model, _some(held_out, FINAL_ANSWERS), live)
        report |= {"training_answers": len(training), "training_tokens": sum(len(each.top_ids) for each in training)}
        write_json(out / "report.json", report)
        report["decode_speed_up"] = _speed_ups(target, model, answers, held_out, plan, budget)
    accelerator.wait_for_everyone()
    return report


def _some(examples: list[Example], count: int) -> list[Example]:
    return examples[:: -(-len(examples) // count)]


def _steps_within(budget: Budget, learner: Learner, losses: Losses) -> int:
    """How many steps fit, judged by the time of a few that change no weight."""
    seconds = []
    for step in range(TIMED_STEPS):
        began = time.monotonic()
        for loss in losses(step):
            loss.backward()
        ops.synchronize(learner.stack.device)
        seconds.append(time.monotonic() - began)
    learner.network.zero_grad()
    return int(budget.least(budget.left() / (mean(seconds[1:]) * OPTIMIZER)))


def _speed_ups(
    target: Vlm, model: BlockModel, answers: Answers, held_out: list[Example], plan: RunPlan, budget: Budget
) -> dict[str, float]:
    """On as many answers as the time allows."""
    steps = budget.left(share=1) / (TIMED_METHODS * plan.pace.step)
    tokens = int(max(2, min(TIMED_TOKENS, plan.data.max_new_tokens, steps)))
    count = int(max(1, min(TIMED_ANSWERS, steps / tokens)))
    try:
        video = answers.video_of(held_out[0].scene)
    except VideoError:  # the stored answers are all that training needs
        return {}
    return decode_speed_ups(target, model, video, _some(held_out, count), tokens)


def _report(model: BlockModel, held_out: list[Example], live: LiveTarget | None) -> dict[str, Any]:
    verifier = live.verify if live else None
    rates = {
        "chain": tokens_per_pass(block_proposer(model, chain=True, verifier=verifier), held_out),
        "tree": tokens_per_pass(block_proposer(model, verifier=verifier), held_out),
        "lookup_chain": tokens_per_pass(lookup_proposer(model.config.block_size - 1, chain=True), held_out),
        "lookup_tree": tokens_per_pass(lookup_proposer(TREE_SIZE), held_out),
    }
    sizes = {"chain_size": model.config.block_size - 1, "tree_size": TREE_SIZE, "held_out_answers": len(held_out)}
    return {"format_version": FORMAT_VERSION, "tokens_per_pass": rates, **sizes}
