"""Ask one question about many videos, or about each stretch of a long one."""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parallelvlm.batch.jobs import Job, windows
from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note, progress_bar, quiet_loading
from parallelvlm.errors import OptionError
from parallelvlm.options import (
    ANSWER_TOKENS,
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    MemoryOptions,
    PromptOptions,
    RedundancyOptions,
    ScoringOptions,
    check_integer,
    check_number,
    check_text,
)
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.system.folders import find_videos

if TYPE_CHECKING:
    from parallelvlm.batch.answering import Answering
    from parallelvlm.batch.results import Results

PLOT_FORMATS = (".png", ".svg", ".pdf")
MODEL_SETTINGS = ("model", "adapter", "revision", "precision", "weights", "quantization_config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("videos", nargs="+", type=Path, metavar="VIDEO", help="a file, or a folder to search with its subfolders")
    add("question")
    add("--out", type=Path, required=True, metavar="FILE", help="JSON Lines; the same command goes on after a kill")
    add("--window", type=float, metavar="SECONDS", help="ask about each stretch of this length")
    add("--plot", type=Path, metavar="FILE", help="with --window and --choices: the first choice's probability in time")
    add("--batch-size", type=int, default=16, metavar="N", help="answers in progress at once (default: %(default)s)")
    shared.add_asking_options(parser)
    shared.add_model_options(parser)
    shared.add_memory_options(parser)
    shared.add_spread_options(parser, tensor_parallel=False)
    shared.add_draft_options(parser)


def _check(arguments: argparse.Namespace) -> None:
    check_text("the question", arguments.question)
    if os.path.exists(arguments.question):  # noqa: PTH110 - Path's raises on long names
        raise OptionError(f"the last argument is the question, but {arguments.question} is a video or a folder")
    check_integer("batch_size", arguments.batch_size, 1, 64)
    for kind in (DraftOptions, MemoryOptions):
        shared.given(arguments, kind)
    if arguments.window is not None:
        check_number("window", arguments.window)
    if arguments.plot and not (
        arguments.window and arguments.choices and arguments.plot.suffix.lower() in PLOT_FORMATS
    ):
        raise OptionError(f"--plot needs --window, --choices, and a name that ends in {' or '.join(PLOT_FORMATS)}")
    if arguments.out.exists() and not arguments.out.is_file():
        raise OptionError(f"--out must be a file, which {arguments.out} is not")
    for path in filter(None, (arguments.out, arguments.plot)):
        shared.make_folder(path.parent)


def _answer_all(
    jobs: list[Job], results: "Results", make: Callable[[], "Answering"], size: int, processes: Any
) -> None:
    """This process's share of the jobs that have no line yet."""
    done = results.of(jobs)
    processes.wait_for_everyone()  # all must divide the same list, so none may add a line before this
    left = [job for job in jobs if job not in done]
    if mine := left[processes.process_index :: processes.num_processes]:
        answering, before = make(), len(done) // processes.num_processes
        with progress_bar(before + len(mine), before, processes.is_main_process) as (bar, say):
            for job, line in answering.run(mine, size, results.version):
                results.add(job, line)
                if "error" in line:
                    say(f"warning: {line['error']}" + f" ({job.video})" * (str(job.video) not in line["error"]))
                bar.update()


def _report(arguments: argparse.Namespace, lines: dict[Job, dict[str, Any]]) -> int:
    from parallelvlm.batch import timeline

    if arguments.window and arguments.choices and (found := timeline.timelines(lines, choice := arguments.choices[0])):
        print(*timeline.best_stretches(found, choice), sep="\n")
        if arguments.plot:
            timeline.plot(found, arguments.question, choice, arguments.plot)
    failed = sum("error" in line for line in lines.values())
    cut = sum(line.get("finish_reason") == "length" for line in lines.values())
    parts = [f"{len(lines) - failed:,} answered", *[f"{cut:,} of them cut off by --max-new-tokens"] * bool(cut)]
    note(
        f"{arguments.out}: "
        + ", ".join(parts + [f"{failed:,} failed; the same command tries those again"] * bool(failed))
    )
    return int(bool(failed))


def _settings(arguments: argparse.Namespace, options: dict[str, Any], frames: FrameOptions) -> dict[str, Any]:
    """What a resumed run must keep."""
    settings = options | asdict(frames) | asdict(shared.chosen(arguments, SpeechOptions))
    settings |= {name: getattr(arguments, name) for name in ("window", *MODEL_SETTINGS)}
    return settings | {"json_schema": json.dumps(options["json_schema"])}  # as text, since the order of its keys counts


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    frames, speech = shared.chosen(arguments, FrameOptions), shared.chosen(arguments, SpeechOptions)
    frames = shared.chosen(arguments, ScoringOptions).applied_to(frames)
    options = {"question": arguments.question}
    for kind in (PromptOptions, GenerationOptions, RedundancyOptions, ScoringOptions):
        options |= asdict(shared.chosen(arguments, kind))
    from parallelvlm.batch.results import Results, lock, state_folder

    videos = find_videos(arguments.videos, filter(None, (arguments.out, state_folder(arguments.out), arguments.plot)))
    if speech.subtitle_file and len(videos) > 1:
        raise OptionError("a subtitle file is for one video; --transcript subtitles finds each video's own")
    quiet_loading()
    from parallelvlm.batch.answering import Answering
    from parallelvlm.console.processes import main_first, start_processes
    from parallelvlm.models.loading import choose_dtype
    from parallelvlm.resuming.model_files import models_of
    from parallelvlm.resuming.record import frames_of_run

    processes, device = start_processes(arguments.device)
    checkpoint = shared.open_checkpoint(arguments)
    checkpoint.check_template()
    dtype = choose_dtype(arguments.dtype, device, checkpoint.family.config)
    arguments.device = arguments.device if arguments.device_map else str(device)

    def make() -> Answering:
        decoder = shared.load_decoder(arguments, checkpoint)
        results.record.check_loaded()
        plain = shared.given(arguments, GenerationOptions)
        decoder.stream(messages=[{"role": "user", "content": arguments.question}], **plain)  # refuses a bad schema once
        return Answering(decoder, frames, speech, bool(arguments.window), options)

    is_main = processes.is_main_process
    # A model's rule is for a whole video. Of a short window it would take only the frames at the edges.
    follows_rule = bool(checkpoint.family.sampling_rule(checkpoint.processor)) and not arguments.window
    with lock(arguments.out) if is_main else nullcontext():
        with main_first(processes):
            results = Results(arguments.out, bool(arguments.window), processes.process_index, speech)
            frames = frames_of_run(frames, results.record.begun, follows_rule, device.type)
            options["max_new_tokens"] = shared.token_limit(arguments, checkpoint, results.record.begun) or ANSWER_TOKENS
            results.begin(_settings(arguments, options, frames) | {"dtype": str(dtype)}, models_of(checkpoint))
        jobs = (
            [job for video in videos for job in windows(video, frames, arguments.window)]
            if arguments.window
            else list(map(Job, videos))
        )
        with main_first(processes):
            if is_main:
                results.tidy(jobs)
        _answer_all(jobs, results, make, arguments.batch_size, processes)
        processes.wait_for_everyone()
        status = _report(arguments, results.of(jobs)) if is_main else 0
    processes.end_training()
    return status
