"""The model behind the page. One thread runs every job in turn, so no answer or race shares the cores with another."""

import io
import threading
import traceback
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from parallelvlm import Cancelled, Location, ParallelVLMError, Progress, Video, VideoSpecDecoder, load_video
from parallelvlm.demos.race import Lap, Track
from parallelvlm.demos.visits import Visit, Visits
from parallelvlm.errors import OptionError, first_line
from parallelvlm.locating.shapes import BOX, Shape
from parallelvlm.options import DRAFTERS, FrameOptions, GenerationOptions, check_choice, check_integer, check_text

REFRESH_SECONDS = 0.25  # a browser on the same machine takes its redraws out of the model's cores
MAX_PIXELS = 1920 * 1080  # bounds what a visitor's frames can take
STAGES = {"vision": "Encoding frames", "prefill": "Reading the prompt", "decode": "Answering"}
WRITERS: dict[str, dict[str, Any]] = {
    "the model, verified": {},
    "the head, in one pass": {"one_pass": True, "guard": 0},
    "the head, guarded": {"one_pass": True},
}


class Settings(NamedTuple):
    """As the page's controls give them."""

    num_frames: int
    start: str | None
    end: str | None
    drafter: str
    keep_ratio: float
    max_new_tokens: int
    temperature: float
    seed: str | None

    @property
    def frames(self) -> dict[str, Any]:
        start, end = ((time or "").strip() or None for time in (self.start, self.end))
        return {"num_frames": self.num_frames, "start": start, "end": end}

    @property
    def generation(self) -> dict[str, Any]:
        seed = (self.seed or "").strip()
        sampling = {"temperature": self.temperature, "seed": int(seed) if seed.isdecimal() else seed or None}
        return {"max_new_tokens": self.max_new_tokens, "do_sample": bool(self.temperature), **sampling}


@dataclass
class Job:
    """What there is to show so far."""

    stop: threading.Event
    stage: str = "Waiting for its turn"
    share: float | None = None  # of the stage
    text: str = ""
    laps: tuple[Lap, ...] = ()
    found: tuple[Video, Location] | None = None
    problem: str = ""
    warnings: list[str] = field(default_factory=list)

    def report(self, stage: str, share: float | None = None) -> None:
        self.stage, self.share = stage, share
        if self.stop.is_set():
            raise Cancelled("stopped")

    def on_progress(self, progress: Progress) -> None:
        count = f": {progress.done} of {progress.total}" * (progress.stage == "vision")
        self.report(
            STAGES[progress.stage] + count, None if progress.stage == "decode" else progress.done / progress.total
        )


class Studio:
    def __init__(
        self, decoder: VideoSpecDecoder, defaults: Settings, max_frames: int, cached: int, uploads: Path
    ) -> None:
        self.defaults, self.max_frames, self.visits = defaults, max_frames, Visits(cached, uploads)
        self.max_new_tokens = max(1024, defaults.max_new_tokens)
        self.name, self.tokenizer = decoder._engine.target.name, decoder.processor.tokenizer
        decoder = decoder.with_drafter("auto")  # which loads the bundled drafter if it suits
        lacking = {name for name, model in decoder._engine.models._asdict().items() if model is None}
        self.blind_block = bool((block := decoder._engine.models.block) and not block.config.visual_rows)
        self.drafters = [name for name in DRAFTERS if name not in lacking]  # no visitor can start a download
        self._decoder = lru_cache(4)(lambda drafter, keep_ratio: decoder.with_drafter(drafter, keep_ratio=keep_ratio))
        self.head = decoder._engine.models.head
        offered = {BOX, Shape("path", 10), Shape("path", 10, 3), *(self.head.shapes if self.head else ())}
        self.shapes = {str(shape): shape for shape in sorted(offered)}
        self._track, self._thread = Track(decoder), ThreadPoolExecutor(1, "demo")

    def __enter__(self) -> "Studio":
        return self

    def __exit__(self, *_: object) -> None:
        self.visits.close()
        self._thread.shutdown(cancel_futures=True)

    def check(self, path: str | None, question: str, settings: Settings) -> None:
        """The page's controls have bounds too, but a client need not use them."""
        if not path:
            raise OptionError("Add a video first: upload one, record one, or pick an example.")
        if not (question or "").strip():
            raise OptionError("Type a question first.")
        check_text("the question", question)
        check_integer("the number of frames", settings.num_frames, 1, self.max_frames)
        check_integer("the length", settings.max_new_tokens, 1, self.max_new_tokens)
        check_choice("the drafter", settings.drafter, self.drafters)
        FrameOptions(**settings.frames), GenerationOptions(**settings.generation)

    def run(self, job: Job, work: Callable[[], None]) -> Generator[None, None, None]:
        """Queues `work`, and yields each time that the page should be drawn again. Closing it stops the work."""
        future = self._thread.submit(work)
        try:
            while not wait([future], REFRESH_SECONDS).done and not (job.stop.is_set() and future.cancel()):
                yield
            if not future.cancelled():
                future.result()
        except Cancelled:
            pass
        except ParallelVLMError as error:
            job.problem = str(error)
        except Exception as error:  # the page must come back to life whatever went wrong
            traceback.print_exc()
            job.problem = f"Something went wrong: {first_line(error)}"
        finally:
            if not future.done():
                job.stop.set()

    def _read(self, job: Job, path: str, settings: Settings) -> Video:
        job.report("Reading the video")
        if not Path(path).is_file():
            raise OptionError("That video is no longer on the server. Add it again.")
        with io.FileIO(path) as file, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            file.name = Path(path).name  # messages name it, and not the server's folder
            video = load_video(file, **settings.frames, max_pixels=MAX_PIXELS)
        job.warnings += [f"{warning.message}." for warning in caught if str(warning.message).startswith(file.name)]
        return video

    def answer(self, job: Job, visit: Visit, path: str, question: str, settings: Settings) -> None:
        turns, chat = visit.turns, visit.chat
        wanted = (path, *settings.frames.values(), settings.drafter, settings.keep_ratio)
        if not chat or visit.made_with != wanted:
            video = self._read(job, path, settings)
            self.visits.make_room(visit)
            history = [turn for turn in turns if turn[1].finish_reason != "cancelled"]
            chat = self._decoder(settings.drafter, settings.keep_ratio).chat(video, history=history)
            job.report(STAGES["vision"])  # the visitor may have moved on
            visit.chat, visit.video, visit.made_with = chat, video, wanted
        stream = chat.stream(question, on_progress=job.on_progress, **settings.generation)
        try:
            for piece in stream:
                job.text += piece
        finally:
            with suppress(ParallelVLMError):  # it has no answer if it ended before its first token
                turns.append((question, stream.answer))

    def locate(
        self, job: Job, visit: Visit, path: str, query: str, shape: str, writer: str, settings: Settings
    ) -> None:
        check_choice("the shape", shape, list(self.shapes))
        check_choice("the writer", writer, list(WRITERS))
        if WRITERS[writer] and self.head:
            settings = settings._replace(num_frames=self.head.num_frames)
        video, wanted = self._read(job, path, settings), (path, *settings.frames.values())
        self.visits.make_room(visit)
        if not (finder := visit.finder) or finder[0] != wanted:
            finder = visit.finder = (wanted, self._decoder("none", self.defaults.keep_ratio).with_drafter("lookup"))
        kind, points, dimensions = self.shapes[shape]
        options = {"points": points, "dimensions": dimensions, **WRITERS[writer]}
        job.found = video, finder[1].locate(video, query, kind, on_progress=job.on_progress, **options)

    def race(self, job: Job, path: str, question: str, settings: Settings) -> None:
        video, decoder = self._read(job, path, settings), self._decoder(settings.drafter, settings.keep_ratio)
        for lap in self._track.race(decoder, video, question, settings.max_new_tokens, job.report):
            job.laps += (lap,)
