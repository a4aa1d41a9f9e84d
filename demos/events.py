"""What the page does when a visitor acts. Each handler gives the parts that have changed."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import gradio as gr

from parallelvlm import ParallelVLMError
from parallelvlm.demos import views
from parallelvlm.demos.studio import Job, Settings, Studio
from parallelvlm.demos.visits import Visit

Updates = dict[Any, Any]


class Parts(NamedTuple):
    chat: gr.HTML
    status: gr.HTML
    frames: gr.HTML
    race: gr.HTML
    found: gr.HTML
    question: gr.Textbox
    ask_button: gr.Button
    race_button: gr.Button
    locate_button: gr.Button
    stop_button: gr.Button


class Events:
    def __init__(self, studio: Studio, parts: Parts) -> None:
        self._studio, self._parts = studio, parts

    def _visit(self, request: gr.Request) -> Visit:
        return self._studio.visits[request.session_hash or ""]

    def _busy(self, busy: bool) -> Updates:
        parts = self._parts
        enabled = dict.fromkeys((parts.ask_button, parts.race_button, parts.locate_button), not busy)
        enabled[parts.stop_button] = busy
        return {button: gr.update(interactive=on) for button, on in enabled.items()}

    def choose(self, request: gr.Request, video: str | None, file: str | None) -> Updates:
        """A new video starts a new conversation."""
        visit, path = self._visit(request), video or file
        if path == visit.path:
            return {self._parts.status: gr.skip()}
        visit.path = path
        visit.uploads.update([path] if path else [])
        return self.clear(request) | {self._parts.status: views.status(f"Ready: {Path(path).name}" if path else "")}

    def clear(self, request: gr.Request) -> Updates:
        visit, parts = self._visit(request), self._parts
        visit.stop.set()
        visit.turns, visit.chat, visit.video, visit.finder = [], None, None, None
        blank = dict.fromkeys((parts.frames, parts.race, parts.found), "")
        return blank | {parts.chat: views.WELCOME, parts.status: views.status()} | self._busy(False)

    def stop(self, request: gr.Request) -> None:
        self._visit(request).stop.set()

    def leave(self, request: gr.Request) -> None:
        self._studio.visits.leave(request.session_hash or "")

    def _job(self, visit: Visit) -> Job:
        visit.stop.set()  # a visitor has one job at a time
        visit.stop = threading.Event()
        return Job(visit.stop)

    def _show(
        self, visit: Visit, job: Job, work: Callable[[], None], draw: Callable[[bool], Updates]
    ) -> Iterator[Updates]:
        """Runs a job, and draws what has changed until it is over or the visitor has moved on."""
        status, turns = self._parts.status, visit.turns
        shown: Updates = {}

        def current() -> bool:
            return visit.turns is turns and visit.stop is job.stop

        with closing(self._studio.run(job, work)) as moments:
            for _ in takewhile(lambda _: current(), moments):
                now = draw(False) | {status: views.status("Stopping" if job.stop.is_set() else job.stage, job.share)}
                changed = {part: value for part, value in (now | self._busy(True)).items() if shown.get(part) != value}
                if changed:
                    shown |= changed
                    yield changed
        if current():
            last = job.problem or ("Stopped." if job.stop.is_set() else " ".join(job.warnings))
            yield draw(True) | {status: views.status(last, problem=bool(job.problem))} | self._busy(False)
        else:
            yield {status: gr.skip()}

    def _refusal(self, path: str | None, question: str, settings: Settings) -> Updates | None:
        try:
            self._studio.check(path, question, settings)
        except ParallelVLMError as error:
            return {self._parts.status: views.status(str(error), problem=True)}
        return None

    def converse(
        self, request: gr.Request, video: str | None, file: str | None, question: str, *values: Any
    ) -> Iterator[Updates]:
        yield self.choose(request, video, file)
        visit, parts, studio, settings = self._visit(request), self._parts, self._studio, Settings(*values)
        if refusal := self._refusal(visit.path, question, settings):
            yield refusal
            return
        job, asked, kept_chat = self._job(visit), len(visit.turns), visit.chat
        earlier, pictures = views.conversation(visit.turns, studio.tokenizer), cache(views.frames)

        def draw(over: bool) -> Updates:
            if not over:
                fresh = {} if visit.chat is kept_chat else {parts.frames: pictures(visit.video)}
                return {parts.chat: earlier + views.turn(question, views.escape(job.text.lstrip()))} | fresh
            text = views.conversation(visit.turns, studio.tokenizer) or views.WELCOME
            if len(visit.turns) == asked:  # nothing was answered, so the question goes back in its box
                return {parts.chat: text, parts.question: question}
            return {parts.chat: text} | (
                {parts.frames: views.frames(visit.video, visit.turns[-1][1], studio.blind_block)} if visit.video else {}
            )

        yield {parts.question: ""}
        yield from self._show(
            visit, job, partial(studio.answer, job, visit, visit.path or "", question, settings), draw
        )

    def race(
        self, request: gr.Request, video: str | None, file: str | None, question: str, *values: Any
    ) -> Iterator[Updates]:
        """Of the question in the box, or else of the conversation's first."""
        yield self.choose(request, video, file)
        visit, settings = self._visit(request), Settings(*values)
        question = (question or "").strip() or (visit.turns[0][0] if visit.turns else "")
        if refusal := self._refusal(visit.path, question, settings):
            yield refusal
            return
        job = self._job(visit)
        work = partial(self._studio.race, job, visit.path or "", question, settings)
        yield from self._show(visit, job, work, lambda _: {self._parts.race: views.race(question, job.laps)})

    def locate(
        self,
        request: gr.Request,
        video: str | None,
        file: str | None,
        query: str,
        shape: str,
        writer: str,
        *values: Any,
    ) -> Iterator[Updates]:
        yield self.choose(request, video, file)
        visit, settings, parts = self._visit(request), Settings(*values), self._parts
        if visit.path and not (query or "").strip():
            yield {parts.status: views.status("Say what to locate first.", problem=True)}
        elif refusal := self._refusal(visit.path, query, settings):
            yield refusal
        else:
            job = self._job(visit)
            work = partial(self._studio.locate, job, visit, visit.path or "", query, shape, writer, settings)
            yield from self._show(
                visit, job, work, lambda _: {parts.found: views.found(*job.found) if job.found else ""}
            )

    def ask_once(self, video: str | None, question: str) -> str:
        """Answers one question about a video, with the settings that the demo was started with."""
        studio, session = self._studio, uuid4().hex
        visit = studio.visits[session]
        job = Job(visit.stop)
        visit.uploads.add(video or "")  # so that a visitor who leaves with the same file does not delete it
        try:
            studio.check(video, question, studio.defaults)
            for _ in studio.run(job, partial(studio.answer, job, visit, video or "", question, studio.defaults)):
                pass
        except ParallelVLMError as error:
            job.problem = str(error)
        finally:
            visit.uploads.clear()  # another client may have just sent it too, so it is left for the sweep
            studio.visits.leave(session)
        if job.problem or not visit.turns:
            raise gr.Error(job.problem or "The server is stopping.", print_exception=False)
        return visit.turns[0][1].text
