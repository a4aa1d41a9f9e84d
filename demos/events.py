"""What the page does when a visitor acts. Each handler gives the parts that have changed."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple
from uuid import uuid4

import gradio as gr

from parallelvlm import ParallelVLMError
from parallelvlm.demos import pictures, views
from parallelvlm.demos.job import Job
from parallelvlm.demos.service import REFRESH_SECONDS, Service
from parallelvlm.demos.settings import Settings
from parallelvlm.demos.visits import Visit

Updates = dict[Any, Any]
IDLE_SECONDS = 1  # between empty updates: Gradio notices that a tab has gone only when it has something to send


class Parts(NamedTuple):
    file: gr.File
    player: gr.HTML
    frames: gr.HTML
    chat: gr.HTML
    status: gr.HTML
    race: gr.HTML
    found: gr.HTML
    edit: gr.JSON  # of the question, which the browser makes unless the visitor has typed something else
    ask_button: gr.Button
    race_button: gr.Button
    locate_button: gr.Button
    stop_button: gr.Button


def _edit(expected: str, text: str) -> dict[str, str]:
    return {"expected": expected, "text": text, "id": uuid4().hex}  # the id makes a repeated edit a change too


def _no_change() -> Updates:
    skipped: Updates = gr.skip()
    return skipped


def _turn_away() -> Updates:
    gr.Info("Still working. Wait for it to finish, or press Stop.", duration=4)
    return _no_change()


class Events:
    def __init__(self, service: Service, parts: Parts) -> None:
        self._service, self._parts = service, parts

    def _visit(self, request: gr.Request) -> Visit:
        return self._service.visits[request.session_hash or ""]

    def _buttons(self, visit: Visit) -> Updates:
        parts, busy = self._parts, bool(visit.job)
        ready = bool(visit.player) and not busy
        enabled = dict.fromkeys((parts.ask_button, parts.race_button, parts.locate_button), ready)
        enabled[parts.stop_button] = busy
        return {button: gr.update(interactive=on) for button, on in enabled.items()}

    def _conversation(self, visit: Visit) -> Updates:
        service, frames = self._service, visit.preview
        if visit.video and visit.turns:
            frames = pictures.frames(visit.video, visit.turns[-1][1], service.info.block_patches)
        welcome = views.READY if visit.player else views.WELCOME
        chat = views.conversation(visit.turns, service.tokenizer) or welcome
        return {self._parts.chat: chat, self._parts.frames: frames}

    def _redraw(self, visit: Visit) -> Updates:
        parts = self._parts
        blank = {parts.race: "", parts.found: "", parts.status: views.status()}
        return blank | {parts.player: visit.player} | self._conversation(visit) | self._buttons(visit)

    def session(self, request: gr.Request) -> str:
        """Also a sign of life, for a tab whose connection has broken."""
        self._visit(request)
        return request.session_hash or ""

    def resume(self, request: gr.Request, earlier: str | None) -> Updates:
        """Gradio reloads the page after a broken connection. `earlier` is the session that the tab had before."""
        visit = self._service.visits.resume(request.session_hash or "", earlier) if earlier else None
        return self._redraw(visit) | {self._parts.file: visit.path} if visit and visit.player else _no_change()

    def disconnect(self, request: gr.Request) -> None:
        self._service.visits.disconnect(request.session_hash or "")

    def choose(self, request: gr.Request, path: str | None) -> Iterator[Updates]:
        """A new video starts a new conversation. It is read at once, and refused if that fails."""
        visit, parts, service, job = self._visit(request), self._parts, self._service, Job()
        if not service.visits.change_video(visit, path, job if path else None):
            yield _no_change()
            return
        if not path:
            yield self._redraw(visit)
            return
        cleared = self._redraw(visit)

        def finish() -> Updates:
            if not job.video or job.stop.is_set():
                service.visits.set_video(visit, None)
                refusal = views.status(job.problem or "Stopped.", problem=bool(job.problem))
                return self._redraw(visit) | {parts.file: None, parts.player: refusal}
            visit.player, visit.preview = pictures.player(path, job.video), pictures.preview(job.video)
            return self._redraw(visit) | {parts.status: views.status(" ".join([f"Ready: {name}", *job.warnings]))}

        name = Path(path).name
        yield from self._show(visit, job, partial(service.read, job, path, service.defaults), lambda: cleared, finish)

    def clear(self, request: gr.Request) -> Updates:
        visit = self._visit(request)
        if not visit.player:  # there is no conversation, and a file that is being read should stay
            return _no_change()
        visit.clear()
        return self._redraw(visit)

    def stop(self, request: gr.Request) -> None:
        if job := self._visit(request).job:
            job.stop.set()

    def _show(
        self,
        visit: Visit,
        job: Job,
        work: Callable[[], object],
        draw: Callable[[], Updates],
        finish: Callable[[], Updates],
        alone: bool = False,
    ) -> Iterator[Updates]:
        """Runs a job, and draws what has changed until it is over or the visitor has moved on."""
        if not self._service.visits.begin(visit, job):
            yield _turn_away()
            return
        status = self._parts.status
        shown: Updates = {}
        sent = monotonic()
        try:
            with closing(self._service.run(job, work, alone)) as moments:
                for _ in takewhile(lambda _: visit.job is job, moments):
                    stage = views.status("Stopping" if job.stop.is_set() else job.stage, job.share)
                    now = draw() | {status: stage} | self._buttons(visit)
                    changed = {part: value for part, value in now.items() if shown.get(part) != value}
                    if changed or monotonic() - sent > IDLE_SECONDS:
                        shown, sent = shown | changed, monotonic()
                        yield changed or _no_change()
            if visit.job is not job:
                yield _no_change()
                return
            last = job.problem or ("Stopped." if job.stop.is_set() else " ".join(job.warnings))
            final = {status: views.status(last, problem=bool(job.problem))} | finish()
        finally:  # also when Gradio closes this generator, because the connection has broken
            if visit.job is job:
                visit.job = None
        yield final | self._buttons(visit)

    def _request(
        self,
        request: gr.Request,
        path: str | None,
        text: str,
        settings: Settings,
        serve: Callable[..., Iterator[Updates]],
    ) -> Iterator[Updates]:
        """Enter works while the buttons are disabled, so this is what keeps one job from cutting off another."""
        visit = self._visit(request)
        if visit.job and visit.player:
            yield _turn_away()
            return
        yield from self.choose(request, path)  # the server may have forgotten the file, or not yet heard of it
        reading = visit.job  # Gradio holds a question until the upload ends, but not until the file has been read
        while reading and visit.job is reading:
            sleep(REFRESH_SECONDS)
            yield _no_change()
        if path and visit.path != path:  # it was refused, or replaced
            yield _no_change()
            return
        try:
            self._service.check(path, text, settings)
        except ParallelVLMError as error:
            yield {self._parts.status: views.status(str(error), problem=True)}
        else:
            yield from serve(visit, path, text, settings)

    def converse(self, request: gr.Request, path: str | None, question: str, *values: Any) -> Iterator[Updates]:
        yield from self._request(request, path, question, Settings(*values), self._converse)

    def _converse(self, visit: Visit, path: str, question: str, settings: Settings) -> Iterator[Updates]:
        parts, service, job, asked = self._parts, self._service, Job(), len(visit.turns)
        earlier, frames = views.conversation(visit.turns, service.tokenizer), cache(pictures.frames)
        emptied = _edit(question, "")

        def draw() -> Updates:
            chat = earlier + views.turn(question, views.escape(job.text.lstrip()))
            return {parts.chat: chat, parts.edit: emptied} | ({parts.frames: frames(job.video)} if job.video else {})

        def finish() -> Updates:
            if len(visit.turns) > asked:
                return self._conversation(visit)
            return {parts.chat: earlier + views.turn(question, "", "not answered"), parts.edit: _edit("", question)}

        return self._show(visit, job, partial(service.answer, job, visit, path, question, settings), draw, finish)

    def race(self, request: gr.Request, path: str | None, question: str, *values: Any) -> Iterator[Updates]:
        """Of the question in the box, or else of the conversation's first."""
        turns = self._visit(request).turns
        question = (question or "").strip() or (turns[0][0] if turns else "")
        yield from self._request(request, path, question, Settings(*values), self._race)

    def _race(self, visit: Visit, path: str, question: str, settings: Settings) -> Iterator[Updates]:
        job = Job()

        def draw() -> Updates:
            return {self._parts.race: views.race(question, job.runs, self._service.tokenizer)}

        return self._show(
            visit, job, partial(self._service.race, job, path, question, settings), draw, draw, alone=True
        )

    def locate(
        self, request: gr.Request, path: str | None, query: str, shape: str, writer: str, *values: Any
    ) -> Iterator[Updates]:
        if path and not (query or "").strip() and not self._visit(request).job:
            yield {self._parts.status: views.status("Say what to locate first.", problem=True)}
        else:
            yield from self._request(request, path, query, Settings(*values), partial(self._locate, shape, writer))

    def _locate(
        self, shape: str, writer: str, visit: Visit, path: str, query: str, settings: Settings
    ) -> Iterator[Updates]:
        job, found = Job(), self._parts.found

        def finish() -> Updates:
            return {found: pictures.found(job.video, job.location) if job.video and job.location else ""}

        work = partial(self._service.locate, job, visit, path, query, shape, writer, settings)
        return self._show(visit, job, work, lambda: {found: ""}, finish)

    def ask_once(self, video: str | None, question: str) -> str:
        """Answers one question about a video, with the settings that the demo was started with."""
        service, session, job = self._service, uuid4().hex, Job()
        visit = service.visits[session]
        visit.path, visit.job = video, job  # so that a visitor who leaves with the same file does not delete it
        turns = visit.turns
        try:
            service.check(video, question, service.defaults)
            for _ in service.run(job, partial(service.answer, job, visit, video or "", question, service.defaults)):
                pass
        except ParallelVLMError as error:
            job.problem = str(error)
        finally:
            visit.path = None  # another client may have just sent it too, so it is left for Gradio's sweep
            service.visits.leave(session)
        if job.problem or not turns:
            raise gr.Error(job.problem or "The server is stopping.", print_exception=False)
        return turns[0][1].text
