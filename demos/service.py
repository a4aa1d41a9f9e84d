"""The model behind the page. Visitors' answers run together, and the decoder batches them. A race runs alone."""

import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from parallelvlm import Answer, Cancelled, ParallelVLMError
from parallelvlm.console import terminal
from parallelvlm.demos import moments, pictures
from parallelvlm.demos.decoders import Decoders
from parallelvlm.demos.job import STAGES, Job
from parallelvlm.demos.listening import Listener
from parallelvlm.demos.live_streams import LiveStreams
from parallelvlm.demos.preparing import Preparation, Preparer
from parallelvlm.demos.race import Race
from parallelvlm.demos.reading import Reader, decoded
from parallelvlm.demos.searching import Searcher
from parallelvlm.demos.settings import Settings
from parallelvlm.demos.views import Turn
from parallelvlm.demos.visits import OpenChat, Visit, Visits
from parallelvlm.errors import OptionError, first_line
from parallelvlm.locating.shapes import BOX, Shape
from parallelvlm.options import QUESTION, check_choice, check_text
from parallelvlm.prompts.frame_choice import even_frames
from parallelvlm.speech import Transcript

REFRESH_SECONDS = 0.25  # a browser on the same machine takes its redraws out of the model's cores
MODEL, HEAD, GUARDED = "the model, verified", "the head, in one pass", "the head, guarded"
WRITERS: dict[str, dict[str, Any]] = {MODEL: {}, HEAD: {"one_pass": True, "guard": 0}, GUARDED: {"one_pass": True}}


def _basis(answer: Answer, opened: OpenChat) -> str:
    """What an answer was made from, in the words of `ask`'s last line."""
    heard = opened.heard
    why = f", since {heard.problem}" if heard and heard.problem else ""
    return f"{terminal.seen(answer, opened.select)} · {terminal.heard(answer, heard)}{why}"


class Service:
    """`fine_tuned` says that the model was trained to locate, whatever its family."""

    def __init__(
        self,
        decoders: Decoders,
        listener: Listener,
        searcher: Searcher,
        defaults: Settings,
        max_frames: int,
        cached: int,
        uploads: Path,
        fine_tuned: bool = False,
        prepares: bool = True,
    ) -> None:
        info = self.info = decoders.info
        self.decoders, self.defaults, self.max_frames = decoders, defaults, max_frames
        self.max_new_tokens = max(1024, defaults.max_new_tokens)
        self.tokenizer, self.fine_tuned = decoders.tokenizer, fine_tuned

        locates, has_head = fine_tuned or info.trained_to_locate, bool(info.head_shapes)
        able = {MODEL: locates, HEAD: has_head, GUARDED: locates and has_head}
        self.writers = [writer for writer in WRITERS if able[writer]]
        offered = {BOX, Shape("path", 10), Shape("path", 10, 3)} if locates else set()
        self.shapes = {str(shape): shape for shape in sorted(offered.union(info.head_shapes))}

        self.visits = Visits(cached, uploads)
        self.reader = Reader(decoders, max_frames)
        self.listener, self._searcher = listener, searcher
        self._race = Race(decoders, listener.options.max_transcript_tokens)
        self._threads = ThreadPoolExecutor(cached, "demo")
        self._at_once, self._places = cached, threading.Semaphore(cached)  # each running job holds a video
        self._entering = threading.Semaphore()
        self._preparer, self._prepares = Preparer(), prepares
        self.streams, self.is_racing = LiveStreams(cached), False

    def __enter__(self) -> "Service":
        return self

    def __exit__(self, *_: object) -> None:
        self.visits.close()
        self.streams.close()
        self._preparer.close()
        self._threads.shutdown(cancel_futures=True)

    def check(self, path: str | None, question: str, settings: Settings) -> None:
        if not path:
            raise OptionError("Add a video first, or wait for its upload to end.")
        if not (question or "").strip():
            raise OptionError("Type a question first.")
        check_text("the question", question)
        settings.check(self.max_frames, self.max_new_tokens)
        check_choice("the drafter", settings.drafter, self.info.drafters)
        check_choice("the precision", settings.precision, self.decoders.precisions)

    def start(
        self, job: Job, work: Callable[[], object], alone: bool = False, then: Callable[[], object] = bool
    ) -> None:
        """Queues `work`. However the job ends, even while it is in the queue, `then` is called."""

        def end(future: Future[None]) -> None:
            error = None if future.cancelled() else future.exception()
            if isinstance(error, ParallelVLMError):
                job.problem = job.problem if isinstance(error, Cancelled) else str(error)
            elif error:  # the page must come back to life whatever went wrong
                traceback.print_exception(error)
                job.problem = f"Something went wrong: {first_line(error)}"
            try:
                then()
            finally:
                job.ended.set()

        job.future = self._threads.submit(self._in_turn, job, work, alone)
        job.future.add_done_callback(end)

    def _in_turn(self, job: Job, work: Callable[[], object], alone: bool) -> None:
        """A job that runs `alone` takes every place, and keeps later ones out while it waits for them."""

        def take(semaphore: threading.Semaphore, holder: ExitStack) -> None:
            while not semaphore.acquire(timeout=REFRESH_SECONDS):
                job.report(job.stage)  # which raises if it has been stopped
            holder.callback(semaphore.release)

        with ExitStack() as running:
            with ExitStack() as entering:
                take(self._entering, entering)
                for _ in range(self._at_once if alone else 1):
                    take(self._places, running)
            running.enter_context(self._preparer.making_way_for(job, alone))
            if alone:
                self.is_racing = True
                running.callback(setattr, self, "is_racing", False)
            work()

    def prepare(self, visit: Visit, settings: Settings) -> None:
        """Has the visitor's video encoded with these settings, in place of any earlier ones."""
        path, preparation = visit.path, None
        with suppress(ParallelVLMError):  # a question will say what is wrong
            self.check(path, QUESTION, settings)
            if path and self._prepares:
                work = partial(self._prepare, visit=visit, path=path, settings=settings)
                preparation = Preparation(visit.chat_key(path, settings), work)
        if not (preparation and visit.preparation and visit.preparation.chat_key == preparation.chat_key):
            self.visits.set_preparation(visit, preparation)
            if preparation:
                self._preparer.add(preparation)

    def _prepare(self, job: Job, visit: Visit, path: str, settings: Settings) -> None:
        if not self.visits.has_room_to_prepare(visit):
            raise Cancelled("other visitors' chats take all the room")
        with visit.answering:
            opened = self._chat(job, visit, path, QUESTION, settings)
        opened.chat.prepare(job.on_progress, job.stop)

    @contextmanager
    def _holding(self, job: Job, visit: Visit) -> Iterator[None]:
        """An answer that was stopped may not have ended yet, and a preparation may be opening the chat."""
        while not visit.answering.acquire(timeout=REFRESH_SECONDS):
            ahead = visit.preparation.job if visit.preparation else job
            job.report(ahead.stage, ahead.share)
        try:
            yield
        finally:
            visit.answering.release()

    def answer(self, job: Job, visit: Visit, path: str, question: str, settings: Settings) -> None:
        with self._holding(job, visit):
            self._answer(job, visit, path, question, settings)

    def _answer(self, job: Job, visit: Visit, path: str, question: str, settings: Settings) -> None:
        turns, opened = visit.turns, self._chat(job, visit, path, question, settings)
        job.video, job.cues, job.warnings = opened.video, tuple(opened.heard or ()), list(opened.warnings)
        job.notice = "" if visit.preparation and visit.preparation.is_ready else opened.notice
        if visit.chat is opened:
            visit.chat = opened._replace(notice="", warnings=())
        stream = opened.chat.stream(question, on_progress=job.on_progress, **settings.generation)
        try:
            job.take(stream)
        finally:
            with suppress(ParallelVLMError):  # it has no answer if it ended before its first token
                turns.append(Turn(question, stream.answer, _basis(stream.answer, opened)))

    def _chat(self, job: Job, visit: Visit, path: str, question: str, settings: Settings) -> OpenChat:
        """The visit's, or else a new one. The frames are held at their full size only until that has taken them."""
        if (opened := visit.chat) and opened.made_with == (path, settings.of_chat):
            return opened
        history = [(turn.question, turn.answer) for turn in visit.turns if turn.answer.finish_reason != "cancelled"]
        video: Any = self.reader.read(job, path, question, settings)
        heard = self._hear(job, path, settings)
        self.visits.make_room(visit)
        decoder, limit = self.decoders.get(settings, job.report), self.listener.options.max_transcript_tokens
        chat = decoder.chat(video, history=history, transcript=heard, max_transcript_tokens=limit)
        job.report(STAGES["vision"])  # the visitor may have moved on
        assert job.video
        select = "changes" if video.selection else None
        visit.chat = OpenChat(chat, (path, settings.of_chat), job.video, select, heard, job.notice, job.warnings)
        return visit.chat

    def _hear(self, job: Job, path: str, settings: Settings) -> Transcript | None:
        heard = self.listener.hear(job, path, settings)
        job.cues = tuple(heard or ())
        return heard

    def search(self, job: Job, visit: Visit, path: str, query: str, settings: Settings) -> None:
        hear = partial(self.listener.hear, job, path, settings)
        searchable = self._searcher.prepare(job, path, settings, hear, visit.searchable)
        self.visits.keep_searchable(visit, path, searchable)
        job.report("Searching")
        job.hits = moments.hits(query, searchable.video.search(query))

    def locate(
        self, job: Job, visit: Visit, path: str, query: str, shape: str, writer: str, settings: Settings
    ) -> None:
        check_choice("the shape", shape, list(self.shapes))
        check_choice("the writer", writer, self.writers)
        if writer != MODEL:
            settings = settings._replace(num_frames=self.info.head_frames)
        elif not settings.num_frames:  # a shape is drawn on the last frame, which a model's own rule may skip
            settings = settings._replace(num_frames=min(even_frames(self.decoders.device.type), self.max_frames))
        video = decoded(self.reader.read(job, path, query, settings))
        wanted = (path, *settings.frames.values(), settings.precision)
        self.visits.make_room(visit)
        if not (finder := visit.finder) or finder[0] != wanted:
            plain = self.decoders.get(self.defaults._replace(drafter="none", precision=settings.precision), job.report)
            finder = visit.finder = (wanted, plain.with_drafter("lookup"))
        kind, points, dimensions = self.shapes[shape]
        options = {"points": points, "dimensions": dimensions, **WRITERS[writer]}
        job.location = finder[1].locate(video, query, kind, on_progress=job.on_progress, **options)
        job.found = pictures.found(video.frames[-1], job.location)

    def race(self, job: Job, path: str, question: str, settings: Settings) -> None:
        video = self.reader.read(job, path, question, settings)
        inputs = self._race.inputs(video, self._hear(job, path, settings) or Transcript(), question)
        job.notice = job.notice and f"{job.notice} After that, stock transformers reads the same frames."
        decoder = self.decoders.get(settings, job.report)
        for named in self._race.run(decoder, inputs, settings.max_new_tokens, job.report):
            job.runs += (named,)
