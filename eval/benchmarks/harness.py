"""What the suites share: reading the videos, taking turns, and publishing a table with the machine's line."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

import parallelvlm
from parallelvlm import Video
from parallelvlm.console.terminal import note, quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.eval.tables import machine_line
from parallelvlm.runtime import ops
from parallelvlm.system.storage import write_text, writing

Input = TypeVar("Input")
Result = TypeVar("Result")


def load_videos(arguments: argparse.Namespace, **options: Any) -> list[Video]:
    """Reads the videos that were named, or else the rendered sample."""
    from parallelvlm.video.render import sample_clip

    options = {"num_frames": arguments.num_frames} | options
    return [parallelvlm.load_video(source, **options) for source in arguments.videos or [sample_clip()]]


def has_llama_cpp() -> bool:
    return bool(find_spec("llama_cpp") and find_spec("gguf"))


def require_llama_cpp() -> None:
    if not has_llama_cpp():
        raise OptionError("--llama-cpp needs more packages: pip install 'parallelvlm[llama-cpp]'")


def llama_cpp_label(flash_attention: bool) -> str:
    return "llama.cpp F16, flash attention" if flash_attention else "llama.cpp F16"


def llama_cpp_methods(arguments: argparse.Namespace) -> dict[str, bool]:
    """The ways to run llama.cpp if it was asked for, each with whether it has flash attention."""
    if not arguments.llama_cpp:
        return {}
    require_llama_cpp()
    return {llama_cpp_label(flash_attention): flash_attention for flash_attention in (False, True)}


def take_turns(
    methods: Mapping[str, Callable[[Input], Result]], inputs: Sequence[Input], quiet: bool = False
) -> dict[str, list[Result]]:
    """Gives each input to every method. The order flips each round, so that a drift in speed hits all alike."""
    results: dict[str, list[Result]] = {name: [] for name in methods}
    for index, each in enumerate(inputs):
        for name in list(methods)[:: -1 if index % 2 else 1]:
            if not quiet:
                note(f"round {index + 1} of {len(inputs)}: {name}")
            results[name].append(methods[name](each))
    return results


def median_seconds(calls: Mapping[str, Callable[[], object]], device: torch.device, repeats: int) -> dict[str, float]:
    """Times short calls in turns, after a round that warms up."""

    def seconds(call: Callable[[], object], _round: int) -> float:
        began = time.perf_counter()
        call()
        ops.synchronize(device)
        return time.perf_counter() - began

    timed = {name: partial(seconds, call) for name, call in calls.items()}
    return {name: median(times[1:]) for name, times in take_turns(timed, range(repeats + 1), quiet=True).items()}


def in_fresh_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls the function in a process that has done nothing else, so that the peak memory there is the call's."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=quiet_loading) as process:
        return process.submit(function, *arguments).result()


def save(name: str, text: str) -> None:
    path = Path(name).resolve()  # a link stays a link
    if path.exists() and not path.is_file():  # a pipe or a device is written to, and not replaced
        with writing(Path(name)):
            path.write_text(text)
    else:
        write_text(path, text)


def publish(lines: Sequence[str], report: Mapping[str, Any], json_file: str | None = None) -> None:
    """`report` holds at least `machine.describe`. If it goes to stdout, as with "-", the lines go to stderr."""
    print(*lines, machine_line(report), sep="\n", file=sys.stderr if json_file == "-" else sys.stdout)
    if json_file == "-":
        print(json.dumps(report))
    elif json_file:
        save(json_file, json.dumps(report, indent=2) + "\n")
