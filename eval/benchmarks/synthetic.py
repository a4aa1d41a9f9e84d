"""`parallelvlm bench --synthetic`: checks the kernels and graphs on this machine, and times every kind of pass.

Random weights give true costs and no acceptance, so a speed-up with a drafter can only be projected.
"""

import argparse
import warnings
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from parallelvlm import VideoSpecDecoder
from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note
from parallelvlm.drafting.policy import LONGEST_CHAIN
from parallelvlm.drafting.rates import sequential_rate
from parallelvlm.errors import OptionError, memory_advice
from parallelvlm.eval import machine
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.random_models import random_question, random_video
from parallelvlm.eval.benchmarks.shapes import SHAPES
from parallelvlm.eval.benchmarks.workloads import VERIFIED_ROWS, SyntheticModels
from parallelvlm.eval.methods import TimedAnswer, run_stock, stock_inputs
from parallelvlm.eval.tables import table
from parallelvlm.models.loading import choose_device, choose_dtype
from parallelvlm.options import DraftOptions, WeightOptions
from parallelvlm.runtime.graphs import padded_rows
from parallelvlm.runtime.stack import TextStack

FORMAT_VERSION = 1
REPEATS, ANSWER_TOKENS, QUESTION_TOKENS = 15, 128, 20
LOGIT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.25}  # of the logits' root mean square
ASSUMED = {"self": 0.9, "small": 0.75, "block": 3.0}  # agreement for a token; for `block`, tokens per pass
STOCK = "stock generate, a step"


def _logit_error(models: SyntheticModels) -> float:
    """Against the reference, over a tree of each size. The second pass of a size is the one that a graph replays."""
    reference = TextStack(models.stack.spec)
    errors = []
    for rows in (1, 3, *VERIFIED_ROWS):
        models.verify(models.stack, models.tree(padded_rows(rows)))
        logits, wanted = (models.verify(stack, models.tree(rows)).float() for stack in (models.stack, reference))
        errors.append((logits - wanted).norm() / wanted.norm())
    return float(torch.stack(errors).max())


def _projections(seconds: dict[str, float]) -> dict[str, float]:
    """Decode speed over a plain step, if the drafters were right as often as is ASSUMED."""
    step = seconds["plain step"]
    passes = [seconds[f"verify {max(padded_rows(rows), 4)} rows"] / step for rows in range(LONGEST_CHAIN + 2)]
    rates = {
        name: max(
            sequential_rate(ASSUMED[name], size, seconds[f"{name}, a token"] / step, passes)
            for size in range(1, LONGEST_CHAIN + 1)
        )
        for name in ("self", "small")
    }
    return rates | {"block": ASSUMED["block"] / (passes[16] + seconds["block, a tree of 15"] / step)}


def _host_seconds(run: TimedAnswer) -> float:
    """The host's share of a round: all but the time from the launch of its pass until the picks are back."""
    return (
        run.decode_seconds - sum(span.end - span.start for span in run.timeline if span.name == "wait")
    ) / run.passes


def _answers(models: SyntheticModels, visual_tokens: int) -> dict[str, float]:
    """Whole answers from the same processor output, with the family's own sampling settings, after a short one."""
    video, decoder = random_video(models.shape, visual_tokens), models.decoder
    inputs = stock_inputs(decoder.processor, video, random_question(QUESTION_TOKENS))

    def answer(drafting: VideoSpecDecoder, tokens: int) -> TimedAnswer:
        return TimedAnswer.of(drafting.generate_from_inputs(inputs, max_new_tokens=tokens))

    stock = partial(run_stock, models.model, inputs, do_sample=models.model.generation_config.do_sample)
    runs = {}
    for name, method in {"stock generate": stock, "plain answer": partial(answer, decoder)}.items():
        method(4)
        runs[name] = method(ANSWER_TOKENS)
    seconds = {}
    for name, run in runs.items():
        seconds[f"{name}, first token"] = run.first_token_seconds
        seconds[f"{name}, a step"] = run.decode_seconds / run.passes
        seconds[f"{name}, {ANSWER_TOKENS} tokens"] = run.total_seconds
    if models.stack.queues:
        auto = answer(decoder.with_drafter("auto"), ANSWER_TOKENS)
        seconds["plain answer, host time in a step"] = _host_seconds(runs["plain answer"])
        seconds["auto, a round"] = auto.decode_seconds / auto.passes
        seconds["auto, host time in a round"] = _host_seconds(auto)
    return seconds


def _context(models: SyntheticModels, visual_tokens: int, bandwidth: float) -> dict[str, Any]:
    seconds = _answers(models, visual_tokens)
    models.prefill(visual_tokens)
    error, device = _logit_error(models), models.stack.device
    seconds["memory floor"] = models.step_bytes / bandwidth
    attentions = models.attentions() if models.stack.backend == "triton" else {}
    workloads = models.passes() | models.batches() | attentions
    medians = harness.median_seconds({name: each.run for name, each in workloads.items()}, device, REPEATS)
    seconds |= {name: medians[name] / each.times for name, each in workloads.items()}
    return {
        "visual_tokens": visual_tokens,
        "logit_error": error,
        "seconds": seconds,
        "projected": _projections(seconds),
    }


def measure(shape: str, device_name: str, dtype_name: str, keep_ratio: float) -> dict[str, Any]:
    device, pair, contexts = choose_device(device_name), SHAPES[shape], []
    if device.type == "cpu" and not shape.startswith("tiny"):
        raise OptionError(f"--synthetic {shape} needs a GPU; on a CPU, use --synthetic tiny")
    dtype = choose_dtype(dtype_name, device, PreTrainedConfig())
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught, memory_advice(f"timing {shape}", "it needs a card of 40 GB"):
        warnings.simplefilter("always", RuntimeWarning)
        bandwidth = machine.Bandwidth(device)()
        note("building the models, and checking the kernels")
        models = SyntheticModels(pair, device, dtype, keep_ratio)
        for visual_tokens in pair.visual_tokens:
            note(f"timing at {visual_tokens:,} visual tokens")
            contexts.append(_context(models, visual_tokens, bandwidth))

    failed = [
        str(warning.message)
        for warning in caught
        if "parallelvlm" in warning.filename and warning.category is RuntimeWarning
    ]
    error = max(context["logit_error"] for context in contexts)
    if not all(context["logit_error"] <= LOGIT_TOLERANCE[dtype] for context in contexts):
        failed.append(f"the logits are off by {error:.2g} of their size")
    graphs = any(replay.capture for replay in getattr(models.stack, "passes", {}).values())
    return {
        "format_version": FORMAT_VERSION,
        **machine.describe(device),
        "settings": {"synthetic": shape, "dtype": str(dtype), "keep_ratio": keep_ratio, "assumed": ASSUMED},
        "checks": {"backend": models.stack.backend, "graphs": graphs, "logit_error": error, "failed": failed},
        "bytes_per_second": bandwidth,
        "contexts": contexts,
    }


RATIOS = {
    "plain step / memory floor": ("plain step", "memory floor"),
    "first token, stock / plain": ("stock generate, first token", "plain answer, first token"),
    "decode, stock / plain": (STOCK, "plain answer, a step"),
    "end to end, stock / plain": tuple(
        f"{name}, {ANSWER_TOKENS} tokens" for name in ("stock generate", "plain answer")
    ),
    "host time / step, plain": ("plain answer, host time in a step", "plain answer, a step"),
    "host time / round, auto": ("auto, host time in a round", "auto, a round"),
    "16 rows / plain step": ("verify 16 rows", "plain step"),
    "batch of 32 / batch of 1": ("batch of 32, a step", "batch of 1, a step"),
    "4-bit step / plain step": ("quantized, a token", "plain step"),
    "dense / pruned attention": ("attention, 1 row: Triton", "attention, 1 row, pruned: Triton"),
}


def describe(report: dict[str, Any]) -> list[str]:
    contexts, checks = report["contexts"], report["checks"]
    times = [context["seconds"] for context in contexts]
    rows = [[f"{name}, ms", *(f"{own[name] * 1e3:.2f}" for own in times)] for name in times[0]]
    rows += [
        [name, *(f"{own[top] / own[bottom]:.2f}x" for own in times)]
        for name, (top, bottom) in RATIOS.items()
        if top in times[0]
    ]
    for name, assumed in ASSUMED.items():
        premise = f"{assumed:g} tokens a pass" if name == "block" else f"agreement {assumed:g}"
        speeds = (f"{context['projected'][name]:.2f}x" for context in contexts)
        rows.append([f"projection: {name} / plain, at {premise}", *speeds])
    return [
        table(["visual tokens", *(f"{context['visual_tokens']:,}" for context in contexts)], rows),
        "\nThe weights are random: costs are measured, and acceptance is assumed. Projections are of decoding alone.",
        f"Kernels: {checks['backend']}. CUDA graphs: {'yes' if checks['graphs'] else 'no'}."
        f" Logits differ from the reference's by {checks['logit_error']:.2g} of their size.",
        *(f"FAILED: {problem}" for problem in checks["failed"]),
    ]


def run(arguments: argparse.Namespace) -> int:
    if arguments.videos or arguments.draft_model or arguments.methods or arguments.timeline:
        raise OptionError("--synthetic takes no video, --draft-model, --methods or --timeline")
    if flags := shared.given(arguments, WeightOptions):
        raise OptionError(f"--synthetic loads no model, so it takes no {shared.flag(next(iter(flags)))}")
    if arguments.precision != "exact":
        raise OptionError("--synthetic times a GPU; for --precision on a CPU, run parallelvlm bench real-sizes")
    keep_ratio = shared.chosen(arguments, DraftOptions).keep_ratio
    report = measure(arguments.synthetic, arguments.device, arguments.dtype, keep_ratio)
    harness.publish(describe(report), report, arguments.json)
    return 1 if report["checks"]["failed"] else 0
