"""An index of one long video: whether its hits are right, what it costs beside `batch --window`, and how it scales."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallelvlm import VideoIndex, VideoSpecDecoder
from parallelvlm.batch.answering import Answering
from parallelvlm.batch.jobs import Job
from parallelvlm.console import arguments as shared
from parallelvlm.console.terminal import note
from parallelvlm.errors import OptionError
from parallelvlm.eval import machine
from parallelvlm.eval.benchmarks import harness, search_scale
from parallelvlm.eval.benchmarks.report import Report, Table
from parallelvlm.eval.benchmarks.suites import SEARCH_PARTS
from parallelvlm.models.loading import choose_device
from parallelvlm.options import FrameOptions, check_choice
from parallelvlm.options.speech import SpeechOptions
from parallelvlm.system.storage import read_json, reading
from parallelvlm.video.source import Source

WINDOW_SECONDS = 8  # of `batch --window`, with a frame a second as the index has
TIMED_WINDOWS = 3
CHOSEN_FRAMES, EVEN_FRAMES = 8, 64
REPAIR = "see docs/formats.md for its form"
Row = tuple[str, str]
Result = TypeVar("Result")


class Query(NamedTuple):
    query: str
    stretches: list[list[float]]  # the start and end of each that is right


class Question(NamedTuple):
    question: str
    choices: list[str]
    answer: str


UNLABELLED = [Query(text, []) for text in ("a dog", "a car on a road", "a computer screen")]  # for the times alone


def read_labels(path: Path) -> tuple[list[Query], list[Question]]:
    labels = read_json(path, REPAIR)
    with reading(path, REPAIR):
        if not (queries := [Query(**each) for each in labels["queries"]]):
            raise ValueError("it has no query")
        return queries, [Question(**each) for each in labels.get("questions", ())]


def timed(call: Callable[..., Result], *arguments: Any, **options: Any) -> tuple[Result, float]:
    began = time.perf_counter()
    return call(*arguments, **options), time.perf_counter() - began


def _index(video: Path, folder: Path, frame_model: str | None, device: str) -> tuple[float, float]:
    """Returns the seconds, with the model's loading, and the peak memory in gigabytes."""
    added, seconds = timed(lambda: VideoIndex(folder, frame_model=frame_model, device=device).add(video))
    if not added.indexed:
        raise OptionError(next(iter(added.failed.values()), f"{folder} has the video already; give a new --index"))
    return seconds, (machine.peak_memory(choose_device(device)) or 0) / 1e9


def _copy_opening(video: Path, seconds: float, copy: Path) -> Path:
    import av

    with av.open(str(video)) as source, av.open(str(copy), "w") as target:
        stream = source.streams.video[0]
        output = target.add_stream_from_template(stream)
        for packet in source.demux(stream):
            if packet.pts is None or (packet.pts - (stream.start_time or 0)) * packet.time_base > seconds:
                break
            packet.stream = output
            target.mux(packet)
    return copy


class Trial:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._video, self._scratch = arguments, arguments.video, scratch
        self._queries, self._questions = read_labels(arguments.labels) if arguments.labels else (UNLABELLED, [])
        self._folder = arguments.index or scratch / "index"
        self._seconds: dict[str, float] = {}  # what `batch` is compared with

    def _open(self) -> VideoIndex:
        index = VideoIndex(self._folder, frame_model=self._arguments.frame_model, device=self._arguments.device)
        index.add(self._video)
        return index

    def _decoder(self) -> VideoSpecDecoder:
        return shared.load_decoder(self._arguments, shared.open_checkpoint(self._arguments))

    def _index_afresh(self, video: Path, folder: Path) -> tuple[float, float]:
        return harness.in_fresh_process(_index, video, folder, self._arguments.frame_model, self._arguments.device)

    def indexing(self) -> Iterator[Row]:
        seconds, peak = self._index_afresh(self._video, self._folder)
        frames = self._open().frame_scores(self._video, self._queries[0].query)
        duration, self._seconds["Indexing"] = frames.ends[-1], seconds
        yield f"Indexing {duration:,.0f} s of video", f"{seconds:.1f} s, for {len(frames.times):,} embedded frames"
        tenth = _copy_opening(self._video, duration / 10, self._scratch / "tenth.mkv")
        _, peak_of_tenth = self._index_afresh(tenth, self._scratch / "tenth")
        yield "Peak memory, for its first tenth and for all of it", f"{peak_of_tenth:.2f} GB and {peak:.2f} GB"

    def hits(self) -> Iterator[Row]:
        index, right, seconds = self._open(), 0, []
        for query, stretches in self._queries:
            (first, *_), taken = timed(index.search, query)
            seconds.append(taken)
            is_right = any(start <= first.peak < end for start, end in stretches)
            right += is_right
            note(f"{'right' if is_right else 'wrong'}: {query} ({first.start:.0f} to {first.end:.0f} s)")
        if self._arguments.labels:
            yield "The first hit is right", f"{right} of {len(self._queries)}"
        command = [sys.executable, "-m", "parallelvlm", "search", "--device", self._arguments.device, "--"]
        _, whole = timed(
            subprocess.run, [*command, self._folder, self._queries[0].query], check=True, capture_output=True
        )
        searches = {"A later search, in Python": median(seconds), "A search as a whole command": whole}
        yield from ((name, f"{taken:.2f} s") for name, taken in searches.items())
        if "Indexing" in self._seconds:
            self._seconds["Indexing and one search"] = self._seconds.pop("Indexing") + whole
        self._seconds |= searches

    def batch(self) -> Iterator[Row]:
        """Times a few windows, after one that warms up, and scales that to the video."""
        frames = self._open().frame_scores(self._video, query := self._queries[0].query)
        duration = float(frames.ends[-1])
        options = {"question": f'Does this video show "{query}"?', "choices": ["Yes", "No"]}
        answering = Answering(self._decoder(), FrameOptions(WINDOW_SECONDS), SpeechOptions(), True, options)
        starts = np.linspace(0, max(duration - WINDOW_SECONDS, 0), TIMED_WINDOWS + 1).tolist()
        first, *jobs = (Job(self._video, (start, start + WINDOW_SECONDS)) for start in starts)

        def answer(some: Sequence[Job]) -> None:
            for _, line in answering.run(some, len(some), lambda _: {}):
                if "error" in line:
                    raise OptionError(line["error"])

        answer([first])
        per_frame = timed(answer, jobs)[1] / (TIMED_WINDOWS * WINDOW_SECONDS)
        projected = per_frame * duration, per_frame * len(frames.times)
        label = f"`batch --window {WINDOW_SECONDS}`, projected from {TIMED_WINDOWS} windows"
        yield label, "{:,.0f} s, or {:,.0f} s on only the frames that were embedded".format(*projected)
        for name, seconds in self._seconds.items():
            yield f"{name}, over those", " and ".join(f"{each / seconds:,.1f}x" for each in projected)

    def questions(self) -> Iterator[Row]:
        index, decoder = self._open(), self._decoder()
        index.search(self._queries[0].query)  # loads its model
        methods: dict[str, dict[str, Any]] = {
            f"{EVEN_FRAMES} even frames": {"num_frames": EVEN_FRAMES},
            f"{CHOSEN_FRAMES} frames by the question": {"num_frames": CHOSEN_FRAMES, "index": index},
        }
        for name, options in methods.items() if self._questions else ():
            right, seconds = 0, []
            for question, choices, wanted in self._questions:
                asked = f"{question} Answer with one of: {', '.join(choices)}."
                answer, taken = timed(decoder.generate, self._video, asked, choices=choices, **options)
                note(f"{name}: {question} {answer.text}")
                right += answer.text == wanted
                seconds.append(taken)
            times = f"the first in {seconds[0]:.1f} s, and a median of {median(seconds):.1f} s"
            yield f"Questions, with {name}", f"{right} of {len(self._questions)} right; {times}"

    def scale(self) -> Iterator[Row]:
        self._open()
        queries = [query.query for query in self._queries]
        yield from search_scale.measure(self._folder, self._scratch, self._video, queries, self._arguments)


def run(arguments: argparse.Namespace) -> Report:
    Source(arguments.video)
    for part in arguments.parts:
        check_choice("a part", part, SEARCH_PARTS)
    with TemporaryDirectory() as scratch:
        trial, rows = Trial(arguments, Path(scratch)), list[Row]()
        for part in filter(arguments.parts.__contains__, SEARCH_PARTS):
            for row in getattr(trial, part)():
                note(": ".join(row))
                rows.append(row)
    return Report(choose_device(arguments.device), [Table.of(["Measurement", "Result"], rows)])
