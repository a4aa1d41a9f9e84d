"""Measure accuracy, exactness and speed on a standard set of videos, or on your own."""

import argparse
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note, progress_bar, quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.eval.method_names import FAST, METHODS, STOCK_WAYS, list_of, method_names
from parallelvlm.eval.sets.folder import SetFolder, download
from parallelvlm.eval.sets.own import read_own, read_plain_columns
from parallelvlm.eval.sets.sample import Dataset, Sample, as_descriptions
from parallelvlm.eval.sets.standard import STANDARD
from parallelvlm.options import (
    THINKING_TOKENS,
    DraftOptions,
    FrameOptions,
    PromptOptions,
    RedundancyOptions,
    check_integer,
)
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.system.tables import TimeRange

if TYPE_CHECKING:
    from parallelvlm.eval.evaluate import Evaluator
    from parallelvlm.eval.ledger import Ledger
    from parallelvlm.eval.model_pool import ModelPool
    from parallelvlm.models.hub import Repository

SETS = (*STANDARD, "rendered")
ASSISTED = {name for name in STOCK_WAYS if name.endswith("-assistant")}
WITHOUT_DRAFT_MODEL = {*set(STOCK_WAYS) - ASSISTED, "none", "lookup", "self", "quantized", "mtp"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("set", metavar="SET", help=f"{', '.join(SETS)}, or your own CSV, JSON Lines, JSON or Parquet file")
    add("--out", type=Path, required=True, metavar="DIR", help="run the same command again to resume")
    add("--data", type=Path, metavar="FOLDER", help="a local copy of a standard set (default: download it)")
    add("--methods", "--drafter", default="auto", metavar="A,B", help=f"of {', '.join(METHODS)} (default: auto)")
    add("--keep-ratios", type=list_of(float), metavar="X,Y", help="a sweep")
    add("--draft-sizes", type=list_of(int), metavar="M,N", help="a sweep")
    add("--describe", action="store_true", help="ask for a long description of each video instead, to time decoding")
    add("--limit", type=int, metavar="N", help="only the first N samples; it may be raised on resuming")
    add(
        "--max-new-tokens",
        type=int,
        metavar="N",
        help=f"(default: 16 or 32 for a choice, else 256, or 512 for a caption; {THINKING_TOKENS} if the model thinks)",
    )
    shared.add_flags(parser, PromptOptions, only=["chat_template_kwargs"])
    shared.add_frame_options(parser)
    shared.add_speech_options(parser)
    shared.add_redundancy_options(parser)
    shared.add_model_options(parser)
    shared.add_spread_options(parser, tensor_parallel=False)
    shared.add_draft_options(parser, drafter=False)


def _set_name(arguments: argparse.Namespace) -> str | None:
    """None for a file. Names may be spelt in any case, with or without hyphens."""
    names = {name.replace("-", ""): name for name in SETS}
    name = None if Path(arguments.set).is_file() else names.get(re.sub(r"[-_]", "", arguments.set.lower()))
    if not (name or Path(arguments.set).is_file()):
        raise OptionError(f"{arguments.set} is no file, and none of the sets {', '.join(SETS)}")
    if arguments.data and name not in STANDARD:
        raise OptionError("--data is for a standard set; the videos of your own are found relative to its file")
    return name


def _named_set(name: str, arguments: argparse.Namespace) -> Dataset:
    if name == "rendered":
        from parallelvlm.eval.sets.rendered import render

        return render(arguments.out / "clips")
    standard = STANDARD[name]
    folder = SetFolder(arguments.data or download(standard.hub_id, standard.revision), note)
    return standard.read(folder, with_subtitles=shared.chosen(arguments, SpeechOptions).is_looked_for)


def _models(pool: "ModelPool", methods: list[str]) -> dict[str, "Repository"]:
    """Each model that the methods load, by the name of its setting."""
    from parallelvlm.resuming.model_files import models_of

    used = {method.removesuffix(FAST) for method in methods}
    small, drafts = used & {"small", *ASSISTED}, used - WITHOUT_DRAFT_MODEL
    target, names = pool.checkpoint, {"draft_model": pool.draft_model if drafts else None}
    if small and pool.small != pool.draft_model:
        names["small_model"] = pool.small
    return models_of(target) | {role: target.sibling(name) for role, name in names.items() if name}


def _plain_samples(arguments: argparse.Namespace) -> list[Sample]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the first reading gave them
        dataset = read_plain_columns(Path(arguments.set))
    return (as_descriptions(dataset) if arguments.describe else dataset).samples


def _answer_all(
    samples: list[Sample], names: list[str], ledger: "Ledger", make: Callable[[], "Evaluator"], processes: Any
) -> None:
    """This process's share of the videos. What failed before is tried again."""
    videos: dict[tuple[Path, TimeRange | None], dict[int, Sample]] = defaultdict(dict)
    for number, sample in enumerate(samples):
        videos[sample.path, sample.stretch][number] = sample
    mine, evaluator = list(videos.values())[processes.process_index :: processes.num_processes], None
    numbers = [number for group in mine for number in group]
    done = {key for key, result in ledger.read(numbers).items() if not result["error"]}
    keys = [(number, name) for number in numbers for name in names]
    with progress_bar(len(keys), len(done.intersection(keys)), processes.is_main_process) as (bar, say):
        for turn, group in enumerate(mine):
            order = names[:: -1 if turn % 2 else 1]  # so that a drift in the machine's speed hits all alike
            wanted = {
                name: left for name in order if (left := [number for number in group if (number, name) not in done])
            }
            if not wanted:
                continue
            evaluator = evaluator or make()
            ledger.version(min(group))  # before it is decoded: an answer must not pass for one about later bytes
            said: set[str | None] = {None}
            for number, name, result in evaluator.run(group, wanted):
                ledger.add(processes.process_index, number, name, result)
                for line in {result["error"], *result["warnings"]} - said:
                    said.add(line)
                    say(f"warning: {line}")
                bar.update()


def _sweeps(arguments: argparse.Namespace) -> tuple[list[float], list[int | None]]:
    """The keep ratios and the draft sizes, each checked as an option."""
    drafting = shared.chosen(arguments, DraftOptions)
    ratios = [replace(drafting, keep_ratio=each).keep_ratio for each in arguments.keep_ratios or [drafting.keep_ratio]]
    sizes = [replace(drafting, draft_size=each).draft_size for each in arguments.draft_sizes or [drafting.draft_size]]
    return ratios, sizes


def _settings(arguments: argparse.Namespace, pool: "ModelPool", frames: FrameOptions) -> dict[str, Any]:
    """What a resumed run must keep. An option that is off is None, which is what a record that lacks it had."""
    drafting = shared.chosen(arguments, DraftOptions)
    redundancy = shared.chosen(arguments, RedundancyOptions)
    ratios, sizes = _sweeps(arguments)
    settings = {name: getattr(arguments, name) for name in ("model", "draft_model", "describe", "max_new_tokens")}
    settings |= {"methods": method_names(arguments.methods), "keep_ratios": ratios, "draft_sizes": sizes}
    settings |= asdict(frames) | {"chat_template_kwargs": arguments.chat_template_kwargs}
    settings |= asdict(shared.chosen(arguments, SpeechOptions))
    settings |= {"selector": drafting.selector, "schedule": drafting.schedule}
    settings |= {"device": pool.device.type, "dtype": str(pool.dtype)}
    settings |= {"device_map": arguments.device_map, "draft_device": arguments.draft_device}
    settings |= {name: value or None for name, value in asdict(redundancy).items()}
    settings |= {"precision": None if arguments.precision == "exact" else arguments.precision}
    settings |= {name: getattr(arguments, name) for name in ("weights", "attn_implementation", "quantization_config")}
    return settings | {"adapter": (adapter := pool.checkpoint.adapter) and adapter.repository.name}


def run(arguments: argparse.Namespace) -> int:
    methods, set_name = method_names(arguments.methods), _set_name(arguments)
    frames = shared.chosen(arguments, FrameOptions)
    if frames.select == "question":
        raise OptionError("eval reads a video once for all of its questions, so it cannot take --select question")
    redundancy = shared.chosen(arguments, RedundancyOptions)
    if (speech := shared.chosen(arguments, SpeechOptions)).subtitle_file:
        raise OptionError("a subtitle file is for one video; --transcript subtitles finds each video's own")
    ratios, sizes = _sweeps(arguments)
    for name in ("limit", "max_new_tokens"):
        if (value := getattr(arguments, name)) is not None:
            check_integer(name, value, 1)
    own = None if set_name else read_own(Path(arguments.set))
    shared.make_folder(arguments.out)

    quiet_loading()
    from parallelvlm.console.processes import main_first, start_processes
    from parallelvlm.eval import machine
    from parallelvlm.eval.evaluate import Evaluator, sweep
    from parallelvlm.eval.ledger import Ledger, lock, questions_digest
    from parallelvlm.eval.model_pool import ModelPool
    from parallelvlm.eval.outputs import write_outputs
    from parallelvlm.resuming.record import frames_of_run

    processes, device = start_processes(arguments.device)
    pool = ModelPool.from_arguments(arguments, device_name=device)
    named = sweep(methods, ratios, sizes)
    follows_rule = bool(pool.checkpoint.family.sampling_rule(pool.checkpoint.processor))

    def make() -> Evaluator:
        evaluator = Evaluator(pool, named, frames, speech, redundancy, arguments.chat_template_kwargs)
        ledger.record.check_loaded()
        return evaluator

    with lock(arguments.out) if processes.is_main_process else nullcontext():
        with main_first(processes):  # the others then find the set, the digests and any migration on disk
            dataset = own or _named_set(set_name or "", arguments)
            dataset = as_descriptions(dataset) if arguments.describe else dataset
            ledger = Ledger(arguments.out, dataset.samples, processes.process_index, speech)
            frames = frames_of_run(frames, ledger.record.begun, follows_rule, device.type)
            arguments.max_new_tokens = shared.token_limit(arguments, pool.checkpoint, ledger.record.begun)
            arguments.selector = arguments.selector or ledger.record.begun.get("selector")  # the default may have moved
            pool.draft_options = shared.given(arguments, DraftOptions)
            settings = _settings(arguments, pool, frames) | {"questions": questions_digest(dataset.samples)}
            ledger.resume(settings, _models(pool, methods), lambda: _plain_samples(arguments) if own else [])
        processes.wait_for_everyone()
        chosen = dataset.samples[: arguments.limit]
        samples = [replace(each, max_new_tokens=arguments.max_new_tokens or each.max_new_tokens) for each in chosen]
        _answer_all(samples, list(named), ledger, make, processes)
        processes.wait_for_everyone()
        if processes.is_main_process:
            about = {"settings": {"set": arguments.set, "limit": arguments.limit} | settings} | machine.describe(device)
            results = ledger.read_all(len(samples), list(named))
            write_outputs(arguments.out, replace(dataset, samples=samples), list(named), results, about)
            print((arguments.out / "table.md").read_text(encoding="utf-8"), end="")
    processes.end_training()
    return 0
