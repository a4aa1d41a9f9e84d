"""Whole answers by stock transformers and by each drafter, on the same inputs."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from parallelvlm import ParallelVLMError, Video
from parallelvlm.console.terminal import note
from parallelvlm.errors import OptionError, first_line
from parallelvlm.eval import machine
from parallelvlm.eval.benchmarks import harness
from parallelvlm.eval.benchmarks.answers_report import summarise, summary_table, trace
from parallelvlm.eval.benchmarks.suites import DEFAULT_METHODS
from parallelvlm.eval.method_names import PEERS, method_names
from parallelvlm.eval.methods import Method, TimedAnswer
from parallelvlm.eval.model_pool import ModelPool
from parallelvlm.eval.tables import lossy_lines

FORMAT_VERSION = 1
WARM_UP_TOKENS = 8
NOT_SETTINGS = ("run", "suite", "method_choices", "token")


def _peak_memory(pool: ModelPool, name: str, video: Video, question: str, tokens: int) -> int | None:
    pool.method(name)(pool.inputs(video, question), tokens)
    return machine.peak_memory(pool.device)


def peak_memories(pool: ModelPool, names: Sequence[str], video: Video, question: str, tokens: int) -> dict[str, float]:
    """Returns the gigabytes that each method takes to load and to answer once."""
    peaks = {}
    for name in names:
        note(f"peak memory: {name}")
        try:
            if peak := harness.in_fresh_process(_peak_memory, replace(pool), name, video, question, tokens):
                peaks[name] = peak / 1e9
        except Exception as error:  # the warm-up will say what is wrong
            if name == names[0] and isinstance(error, ParallelVLMError):
                raise  # such as a broken checkpoint, which every other process would load in vain
    return peaks


def peer_methods(pool: ModelPool, names: Sequence[str], folder: Path) -> dict[str, Method]:
    if not (wanted := [name for name in names if name in PEERS]):
        return {}
    harness.require_llama_cpp()
    if pool.checkpoint.family.name != "SmolVLM2":
        raise OptionError("llama.cpp is timed here only with SmolVLM2; the suite real-sizes has it for Qwen3.5")
    from parallelvlm.eval.benchmarks import gguf_files, llamacpp

    files = gguf_files.write_both(pool.stock, folder)
    return {name: partial(llamacpp.answer_like, files, PEERS[name]) for name in wanted}


def warm_up(pool: ModelPool, names: Sequence[str], optional: bool, video: Video, question: str) -> dict[str, Method]:
    """Returns the methods that run. If they are `optional`, one after the first that cannot is named and left out."""
    inputs = pool.inputs(Video(video.frames[:2], video.timestamps[:2]), question)
    methods = {}
    for name in names:
        note(f"warming up: {name}")
        try:
            method = pool.method(name)
            if not name.endswith("-compiled"):  # it warms itself up, for the size that it gets
                method(inputs, WARM_UP_TOKENS)
            methods[name] = method
        except Exception as error:
            # transformers' own speculation fails on some video models, each time in its own way.
            if not (isinstance(error, ParallelVLMError) or name.startswith("stock-")):
                raise
            if not optional or name == names[0]:
                raise ParallelVLMError(f"{name} cannot run: {first_line(error)}") from error
            note(f"leaving out {name}: {first_line(error)}")
    return methods


def measure(
    pool: ModelPool, methods: Mapping[str, Method], videos: Sequence[Video], question: str, tokens: int
) -> tuple[dict[str, list[TimedAnswer]], float]:
    """Returns each method's answers, and the memory's bytes a second, as read just after plain decoding if that ran."""
    bandwidth = machine.Bandwidth(pool.device)
    rates: dict[str, list[float]] = {name: [] for name in methods}
    inputs = lru_cache(1)(lambda index: pool.inputs(videos[index], question))

    def answer(name: str, index: int) -> TimedAnswer:
        timed = methods[name](inputs(index), tokens)
        rates[name].append(bandwidth())
        return timed

    answers = harness.take_turns({name: partial(answer, name) for name in methods}, range(len(videos)))
    return answers, median(rates.get("none") or [rate for own in rates.values() for rate in own])


def memory_floor(weight_bytes: int, rate: float, plain_speed: float | None) -> tuple[dict[str, Any], str]:
    """Returns the least time that a step can take, for the report and in words."""
    seconds = weight_bytes / rate
    over = 1 / (plain_speed * seconds) if plain_speed else None
    floor = {"weight_bytes": weight_bytes, "bytes_per_second": rate, "seconds": seconds, "plain_step_over_floor": over}
    line = f"Memory floor: {weight_bytes / 1e6:.0f} MB of weights at {rate / 1e9:.1f} GB/s is {seconds * 1e3:.1f} ms"
    return floor, line + (f" a step. A plain step takes {over:.2f} times that." if over else " a step.")


def run(arguments: argparse.Namespace) -> None:
    names = method_names(arguments.methods, arguments.method_choices) if arguments.methods else DEFAULT_METHODS
    question, tokens = arguments.question, arguments.max_new_tokens
    videos = harness.load_videos(arguments)
    pool = ModelPool.from_arguments(arguments)
    settings = {name: value for name, value in vars(arguments).items() if name not in NOT_SETTINGS}
    settings["dtype"] = str(pool.dtype)  # this also refuses an unknown model

    own = [name for name in names if name not in PEERS]
    peaks = {} if arguments.no_memory else peak_memories(pool, own, videos[0], question, tokens)
    with TemporaryDirectory() as folder:
        ready = peer_methods(pool, names, Path(folder)) | warm_up(pool, own, not arguments.methods, videos[0], question)
        methods = {name: ready[name] for name in names if name in ready}
        answers, rate = measure(pool, methods, videos * arguments.repeats, question, tokens)

    summary = {name: row | {"peak_memory_gb": peaks.get(name)} for name, row in summarise(answers).items()}
    floor, floor_line = memory_floor(pool.weight_bytes, rate, summary.get("none", {}).get("tokens_per_second"))
    report = {
        "format_version": FORMAT_VERSION,
        **machine.describe(pool.device),
        "baseline": names[0],
        "floor": floor,
        "methods": summary,
        "settings": settings,
    }
    baseline_line = f"\nSpeed-ups are over {names[0]}, and tokens are compared with its own."
    harness.publish([summary_table(summary), baseline_line, *lossy_lines(summary), floor_line], report, arguments.json)
    if arguments.timeline:
        harness.save(arguments.timeline, json.dumps(trace({name: own[-1] for name, own in answers.items()})))
