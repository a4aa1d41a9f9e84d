"""Decoding after thousands of tokens: a step beside the memory floor, and what pruning is worth to each drafter.

A video is prefilled once. Every method then answers on those same rows, with the visual tokens that its selector keeps.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import NamedTuple

from torch import Tensor

from parallelvlm import Answer, Video
from parallelvlm.drafting.itself import pruned_labels
from parallelvlm.drafting.pruning import PruneScores, prune
from parallelvlm.engine.call import Call
from parallelvlm.engine.call import run as run_calls
from parallelvlm.engine.core import Engine
from parallelvlm.engine.prefix import BuiltPrefix, Tail
from parallelvlm.engine.request import Request
from parallelvlm.errors import OptionError
from parallelvlm.eval import machine
from parallelvlm.eval.benchmarks import harness, steps
from parallelvlm.eval.benchmarks.pruning import scored_prefill
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.models import Vlm
from parallelvlm.options import QUESTION, SELECTORS, DraftOptions, GenerationOptions, MemoryOptions, check_choice
from parallelvlm.runtime.prompt import TEXT
from parallelvlm.runtime.stack import run_to_end
from parallelvlm.system.timer import Timer

HEADER = ("method", "tokens/pass", "tokens/s", "decode", "end to end", "answers equal to none's")
STEPS_HEADER = ("in turns", "ms", "in memory floors")
RATIOS = (0.02, 0.1, 0.25)


class Prefilled(NamedTuple):
    prefix: BuiltPrefix  # which keeps no visual token
    scores: dict[str, PruneScores]  # by selector
    seconds: float


def method_named(name: str) -> DraftOptions:
    """The name is a drafter's, and then any selector and keep ratio, as in quantized:uv:0.1."""
    drafter, *pruning = name.split(":")
    check_choice("each method's drafter", drafter, ("none", "self", "quantized"))
    try:
        return DraftOptions(drafter, **{"selector": pruning[0], "keep_ratio": float(pruning[1])} if pruning else {})  # type: ignore[arg-type]
    except (IndexError, ValueError):
        raise OptionError(f"a method is DRAFTER or DRAFTER:SELECTOR:KEEP_RATIO; got {name!r}") from None


def prefill(target: Vlm, video: Video) -> Prefilled:
    stack, layout, timer = target.stack, target.layout(video, QUESTION, None), Timer()
    prompt, state = run_to_end(target.encode(layout, timer)), stack.new_state(shift=layout.shift)
    state.mark(layout.end)
    scores, _ = scored_prefill(stack, prompt, state)
    snapshot = state.split(layout.end)
    tail = Tail(layout.ids[layout.end :].tolist(), state.snapshot())
    return Prefilled(BuiltPrefix(layout, snapshot, tail, layout.frames == TEXT), scores, timer.now())


def kept(prefilled: Prefilled, selector: str, keep_ratio: float) -> Tensor:
    keep = prefilled.prefix.keep.clone()
    keep[~prefilled.prefix.keep] = prune(prefilled.scores[selector], keep_ratio)
    return keep


def seen(prefilled: Prefilled, selector: str, keep_ratio: float) -> Tensor:
    """The rows of the video that the pruned 4-bit copy attends to."""
    layout = prefilled.prefix.layout
    return (kept(prefilled, selector, keep_ratio)[: layout.end] & ~pruned_labels(layout, keep_ratio)).nonzero()[:, 0]


def agreement(target: Vlm, prefilled: Prefilled, tokens: list[int], selector: str, keep_ratio: float) -> float:
    """How often the 4-bit copy picks the answer's next token, given the true ones before it."""
    prefix, copy = prefilled.prefix, target.int4.stack
    assert copy
    state = target.stack.new_state(prefix.snapshot, prefix.layout.shift)
    state.restore(prefix.first_tail.snapshot, prefix.first_tail.snapshot.length)
    scratch = state.scratch(len(tokens), seen(prefilled, selector, keep_ratio))
    picks = copy.step(tokens, [scratch.begin(len(tokens))]).argmax(1).tolist()
    return fmean(pick == token for pick, token in zip(picks, tokens[1:], strict=False))


def answer(engine: Engine, tokens: int, prefilled: Prefilled) -> Answer:
    layout, keep = prefilled.prefix.layout, kept(prefilled, engine.options.selector, engine.options.keep_ratio)
    key, ids = ("the video",), layout.ids.tolist()
    engine.prefixes.acquire(key, engine).built = replace(prefilled.prefix, keep=keep)
    sampler = engine.sampler(ids, GenerationOptions(tokens, tokens, do_sample=False))
    return run_calls(Call(engine, Request(layout, ids, sampler, sampler, Timer(), key)))[0]


def pass_seconds(target: Vlm, prefilled: Prefilled) -> dict[str, float]:
    stack, prefix, bandwidth = target.stack, prefilled.prefix, machine.Bandwidth(target.stack.device)
    state = stack.new_state(prefix.snapshot, prefix.layout.shift)
    calls = {steps.FLOOR: bandwidth.read, **steps.passes(stack, state)}
    if copy := target.int4.stack:
        usual = seen(prefilled, DraftOptions().selector, DraftOptions().keep_ratio)
        for name, rows in (("a 4-bit step", None), ("a pruned 4-bit step", usual)):
            scratch = stack.new_state(prefix.snapshot, prefix.layout.shift).scratch(steps.REPEATS + 1, rows)
            calls[name] = steps.passes(copy, scratch)[steps.PLAIN]
    seconds = harness.median_seconds(calls, stack.device, steps.REPEATS)
    seconds[steps.FLOOR] *= (stack.step_bytes + prefix.layout.end * stack.row_bytes) / bandwidth.nbytes
    return seconds


def rows(answers: dict[str, list[Answer]], prefill_seconds: float) -> Iterator[list[str]]:
    def decode_seconds(name: str) -> float:
        return sum(each.stats.decode_seconds for each in answers[name])

    for name, own in answers.items():
        tokens, seconds = sum(each.stats.new_tokens - 1 for each in own), decode_seconds(name)
        equal = sum(each.token_ids == plain.token_ids for each, plain in zip(own, answers["none"], strict=True))
        whole = (prefill_seconds + decode_seconds("none")) / (prefill_seconds + seconds)
        speed = [f"{tokens / seconds:.1f}", f"{decode_seconds('none') / seconds:.2f}x", f"{whole:.2f}x"]
        yield [name, f"{tokens / sum(each.stats.target_passes for each in own):.2f}", *speed, f"{equal} of {len(own)}"]


def agreement_table(target: Vlm, prefills: list[Prefilled], answers: list[Answer]) -> Table:
    def cell(selector: str, keep_ratio: float) -> str:
        pairs = zip(prefills, answers, strict=True)
        return f"{fmean(agreement(target, own, each.token_ids, selector, keep_ratio) for own, each in pairs):.1%}"

    nothing, everything = cell("even", 0), cell("even", 1)
    cells = [[each, nothing, *(cell(each, ratio) for ratio in RATIOS), everything] for each in SELECTORS]
    return Table.of(["the 4-bit copy's agreement", *(f"keep {ratio:g}" for ratio in (0, *RATIOS, 1))], cells)


def run(arguments: argparse.Namespace) -> Report:
    methods = {name: method_named(name) for name in ("none", *arguments.drafters)}
    videos, pool = harness.load_videos(arguments), ModelPool.from_arguments(arguments)
    target = pool.checkpoint.load(pool.device, pool.dtype, precision=pool.precision)
    engines = {name: Engine(target, options, MemoryOptions(0)) for name, options in methods.items()}
    calls = {name: partial(answer, engine, arguments.max_new_tokens) for name, engine in engines.items()}

    prefills = [prefill(target, video) for video in videos]
    answers, passes = harness.take_turns(calls, prefills), defaultdict(list)
    for prefilled in prefills:
        for name, seconds in pass_seconds(target, prefilled).items():
            passes[name].append(seconds)
    floor, waits = median(passes[steps.FLOOR]), [each.seconds for each in prefills]
    costs = [[name, f"{median(own) * 1e3:.1f}", f"{median(own) / floor:.2f}"] for name, own in passes.items()]
    length = median(len(each.prefix.layout.ids) for each in prefills)
    remark = f"The median prompt has {length:.0f} tokens, and took {median(waits):.1f} s."
    parts: list[Table | str] = [Table.of(HEADER, rows(answers, sum(waits))), Table.of(STEPS_HEADER, costs), remark]
    if target.int4.stack:
        parts.append(agreement_table(target, prefills, answers["none"]))
    return Report(pool.device, parts)
