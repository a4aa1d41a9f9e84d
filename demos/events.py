"""What the page does when a visitor acts. A handler changes the visit, and then the page follows its screen."""

from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple
from uuid import uuid4

import gradio as gr

from parallelvlm import ParallelVLMError
from parallelvlm.demos import views
from parallelvlm.demos.screen import Screen
from parallelvlm.demos.service import REFRESH_SECONDS, Service
from parallelvlm.demos.settings import Settings
from parallelvlm.demos.tasks import Answering, Locating, Racing, Reading, Searching, Task
from parallelvlm.demos.visits import Visit

Updates = dict[Any, Any]
IDLE_SECONDS = 1  # between empty updates: Gradio notices that a tab has gone only when it has something to send
TOAST_SECONDS = 4
FIRST_TOKEN_SECONDS = 0.02  # between looks, at the very start of a job


class Parts(NamedTuple):
    file: gr.File
    subtitles: gr.File
    player: gr.HTML
    timeline: gr.HTML
    frames: gr.HTML
    chat: gr.HTML
    status: gr.HTML
    race: gr.HTML
    found: gr.HTML
    hits: gr.HTML
    edit: gr.JSON
    ask_button: gr.Button
    race_button: gr.Button
    locate_button: gr.Button
    search_button: gr.Button
    stop_button: gr.Button


def _no_change() -> Updates:
    skipped: Updates = gr.skip()
    return skipped


def _turn_away() -> Updates:
    gr.Info("Still working. Wait for it to finish, or press Stop.", duration=TOAST_SECONDS)
    return _no_change()


def session_of(request: gr.Request) -> str:
    """Gradio gives each load of the page a new one."""
    return request.session_hash or ""


class Events:
    def __init__(self, service: Service, parts: Parts) -> None:
        self._service, self._visits, self._parts = service, service.visits, parts

    def _visit(self, request: gr.Request) -> Visit:
        return self._visits[session_of(request)]

    def _draw(self, screen: Screen, task: Task | None) -> Updates:
        parts, ready = self._parts, bool(screen.player) and not task
        screen = task.running(screen) if task else screen
        return {
            parts.player: screen.player or screen.refusal,
            parts.timeline: screen.timeline,
            parts.frames: screen.frames or screen.preview,
            parts.chat: screen.chat or (views.READY if screen.player else views.WELCOME),
            parts.status: screen.status,
            parts.race: screen.race,
            parts.found: screen.found,
            parts.hits: screen.hits,
            parts.edit: screen.edit and screen.edit._asdict(),
            parts.ask_button: gr.update(interactive=ready),
            parts.race_button: gr.update(interactive=ready),
            parts.locate_button: gr.update(interactive=ready),
            parts.search_button: gr.update(interactive=ready),
            parts.stop_button: gr.update(interactive=bool(task)),
        }

    def _follow(self, request: gr.Request) -> Iterator[Updates]:
        """Sends what has changed, until the visitor has no job and the page is up to date.

        Several handlers may follow one visit. Each looks again after its last update, so none leaves a stale one.
        """
        shown: Updates = {}
        began = sent = monotonic()
        while True:
            screen, task = self._visits.look(session_of(request))
            now = self._draw(screen, task)
            changed = {part: value for part, value in now.items() if shown.get(part) != value}
            if not (changed or task):
                break
            if changed or monotonic() - sent > IDLE_SECONDS:
                shown, sent = now, monotonic()
                yield changed or _no_change()
            if task:
                is_imminent = not task.job.text and monotonic() - began < REFRESH_SECONDS  # if the video is encoded
                task.job.ended.wait(FIRST_TOKEN_SECONDS if is_imminent else REFRESH_SECONDS)
        yield _no_change()  # Gradio sends the last update a second time, by when it may be stale

    def _follow_file(self, request: gr.Request) -> Iterator[Updates]:
        """Follows the reading of an upload, and takes a file that was refused out of its box."""
        yield from self._follow(request)
        if self._visit(request).screen.refusal:
            yield {self._parts.file: None}
            yield _no_change()

    def _start(self, visit: Visit, task: Task) -> None:
        self._service.start(task.job, task.work, task.alone, partial(self._visits.end, visit, task))

    def keep_alive(self, request: gr.Request) -> None:
        """A sign of life from a tab whose connection has broken."""
        self._visit(request)

    def resume(self, request: gr.Request, earlier: str | None) -> Iterator[Updates]:
        """Gradio reloads the page after a broken connection. `earlier` has the sessions that the tab had before."""
        visit = self._visits.resume(session_of(request), (earlier or "").split())
        if path := visit.path:
            yield {self._parts.file: path, self._parts.subtitles: visit.subtitles}
            yield from self._follow_file(request)
        else:
            yield _no_change()

    def disconnect(self, request: gr.Request) -> None:
        self._visits.disconnect(session_of(request))

    def choose(self, request: gr.Request, path: str | None) -> Iterator[Updates]:
        """A new video starts a new conversation."""
        visit, service = self._visit(request), self._service
        reading = Reading(service, visit, path, "", service.defaults) if path else None
        if not self._visits.change_video(visit, path, reading):
            yield _no_change()
            return
        if reading:
            self._start(visit, reading)
        yield from self._follow_file(request)

    def prepare(self, request: gr.Request, *values: Any) -> None:
        self._service.prepare(self._visit(request), Settings.typed(*values))

    def follow_preparation(self, request: gr.Request) -> Iterator[str]:
        """Until it has ended, or another has taken its place."""
        visit, shown, sent = self._visit(request), None, monotonic()
        preparation = visit.preparation
        while preparation and not preparation.ended.wait(REFRESH_SECONDS):
            now = views.ahead("" if visit.task else f"{preparation.job.stage}, while you type.")
            if now != shown or monotonic() - sent > IDLE_SECONDS:
                shown, sent = now, monotonic()
                yield now
        if visit.preparation in (preparation, None):
            is_ready = visit.preparation and visit.preparation.is_ready
            yield views.ahead("The video has been encoded ahead of your question." if is_ready else "")
        yield gr.skip()

    def choose_subtitles(self, request: gr.Request, path: str | None) -> None:
        """A request brings its own subtitles. The visit has them for a reload, and to delete them."""
        self._visits.set_subtitles(self._visit(request), path)

    def clear(self, request: gr.Request) -> Iterator[Updates]:
        visit = self._visit(request)
        if visit.screen.player:  # else there is no conversation, and a file that is being read should stay
            screen = visit.screen
            self._visits.clear(visit, Screen(player=screen.player, preview=screen.preview, hits=screen.hits))
        yield from self._follow(request)

    def stop(self, request: gr.Request) -> None:
        if task := (visit := self._visit(request)).task:
            task.job.cancel()
            self._visits.set_preparation(visit, None)

    def _request(
        self, request: gr.Request, path: str | None, text: str, values: tuple[Any, ...], kind: Callable[..., Task]
    ) -> Iterator[Updates]:
        """Enter works while the buttons are disabled, so this is what keeps one job from cutting off another."""
        visit, settings = self._visit(request), Settings.typed(*values)
        if visit.task and visit.screen.player:
            yield _turn_away()
            return
        yield from self.choose(request, path)  # the server may have forgotten the file, or not yet heard of it
        if visit.task:  # Gradio holds a question until the upload ends, but not until the file has been read
            yield from self._follow(request)
        if path and (visit.path != path or visit is not self._visit(request)):  # it was refused, or replaced
            yield _no_change()
            return
        try:
            self._service.check(path, text, settings)
        except ParallelVLMError as error:
            self._visits.refuse(visit, str(error))
        else:
            if not self._visits.begin(visit, task := kind(self._service, visit, path, text, settings)):
                yield _turn_away()
                return
            self._start(visit, task)
        yield from self._follow(request)

    def converse(self, request: gr.Request, path: str | None, question: str, *values: Any) -> Iterator[Updates]:
        yield from self._request(request, path, question, values, Answering)

    def race(self, request: gr.Request, path: str | None, question: str, *values: Any) -> Iterator[Updates]:
        """Races the question in the box, or else the conversation's first."""
        turns = self._visit(request).turns
        question = (question or "").strip() or (turns[0].question if turns else "")
        yield from self._request(request, path, question, values, Racing)

    def locate(
        self, request: gr.Request, path: str | None, query: str, shape: str, writer: str, *values: Any
    ) -> Iterator[Updates]:
        yield from self._seek(request, path, query, values, partial(Locating, shape=shape, writer=writer), "locate")

    def search(self, request: gr.Request, path: str | None, query: str, *values: Any) -> Iterator[Updates]:
        yield from self._seek(request, path, query, values, Searching, "search for")

    def _seek(
        self,
        request: gr.Request,
        path: str | None,
        query: str,
        values: tuple[Any, ...],
        kind: Callable[..., Task],
        verb: str,
    ) -> Iterator[Updates]:
        visit = self._visit(request)
        if path and not (query or "").strip() and not visit.task:
            self._visits.refuse(visit, f"Say what to {verb} first.")
            yield from self._follow(request)
        else:
            yield from self._request(request, path, query, values, kind)

    def ask_once(self, video: str | None, question: str) -> str:
        """Answers one question about a video, with the settings that the demo was started with."""
        service, session = self._service, uuid4().hex
        try:
            service.check(video, question, service.defaults)
        except ParallelVLMError as error:
            raise gr.Error(str(error), print_exception=False) from None
        visit = self._visits[session]
        task, turns = Answering(service, visit, video or "", question, service.defaults), visit.turns
        visit.path, visit.task = video, task  # so that a visitor who leaves with the same file does not delete it
        service.start(task.job, task.work)
        while not task.job.ended.wait(REFRESH_SECONDS):
            self._visits.look(session)
        visit.path = None  # another client may have just sent it too, so it is left for Gradio's sweep
        self._visits.leave(session)
        if task.job.problem or not turns:
            raise gr.Error(task.job.problem or "The server is stopping.", print_exception=False)
        return turns[0].answer.text
