"""The jobs that a visitor can start, each with what it puts on the screen."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from parallelvlm.demos import moments, pictures, views
from parallelvlm.demos.job import Job
from parallelvlm.demos.screen import Edit, Screen
from parallelvlm.demos.settings import Settings

if TYPE_CHECKING:
    from parallelvlm.demos.service import Service
    from parallelvlm.demos.visits import Visit


class Task(ABC):
    alone = False  # whether it waits until no other job is running

    def __init__(self, service: "Service", visit: "Visit", path: str, text: str, settings: Settings) -> None:
        """`text` is the question, or what to locate or to search for."""
        self.job = Job()
        self._service, self._visit = service, visit
        self._path, self._text, self._settings = path, text, settings
        self._thumbnails, self._timeline = cache(pictures.frames), cache(moments.timeline)

    @abstractmethod
    def work(self) -> None:
        """Runs on one of the service's threads."""

    def _draw(self, screen: Screen) -> Screen:
        """Adds what the job has made so far."""
        if not (video := self.job.video):
            return screen
        return replace(screen, frames=self._thumbnails(video), timeline=self._timeline(video, self.job.cues))

    def running(self, screen: Screen) -> Screen:
        """`screen` is the one from before the job began."""
        job = self.job
        return self._draw(screen).saying("Stopping" if job.stop.is_set() else job.stage, job.share, notice=job.notice)

    def ended(self, screen: Screen) -> Screen:
        job = self.job
        last_word = job.problem or ("Stopped." if job.stop.is_set() else " ".join(job.warnings))
        return self._draw(screen).saying(last_word, problem=bool(job.problem))


class Reading(Task):
    """A new file is read at once, and refused if that fails."""

    def work(self) -> None:
        self._service.reader.preview(self.job, self._path)

    def _draw(self, screen: Screen) -> Screen:
        return screen

    def ended(self, screen: Screen) -> Screen:
        job = self.job
        if not job.video or job.stop.is_set():
            return Screen(refusal=views.status(job.problem or "Stopped.", problem=bool(job.problem)))
        player = pictures.player(self._path, job.video, job.player_offset)
        ready = Screen(player=player, preview=pictures.preview(job.video))
        return ready.saying(" ".join([f"Ready: {Path(self._path).name}", *job.warnings]))


class Answering(Task):
    """The question leaves its box, and goes back there if it gets no answer."""

    def __init__(self, service: "Service", visit: "Visit", path: str, text: str, settings: Settings) -> None:
        super().__init__(service, visit, path, text, settings)
        self.job.chat_key = visit.chat_key(path, settings)
        self._turns = visit.turns  # the job adds its own turn to this list
        self._number = len(visit.turns)
        self._earlier = views.conversation(visit.turns, service.tokenizer)
        self._emptied = Edit(uuid4().hex, (text,), "")

    def work(self) -> None:
        self._service.answer(self.job, self._visit, self._path, self._text, self._settings)

    def _draw(self, screen: Screen) -> Screen:
        turn = views.turn(self._text, views.reasoning(self.job.reasoning) + views.escape(self.job.text.lstrip()))
        return replace(super()._draw(screen), chat=self._earlier + turn, edit=self._emptied)

    def ended(self, screen: Screen) -> Screen:
        screen, service = super().ended(screen), self._service
        if not (turn := self._turns[self._number :]):
            returned = Edit(uuid4().hex, ("", self._text), self._text)
            return replace(screen, chat=self._earlier + views.turn(self._text, "", "not answered"), edit=returned)
        if video := self.job.video:
            frames = pictures.frames(video, turn[0].answer, service.info.block_patches)
            screen = replace(screen, frames=frames, timeline=moments.timeline(video, self.job.cues, turn[0].answer))
        return replace(screen, chat=self._earlier + views.conversation(turn, service.tokenizer))


class Racing(Task):
    alone = True

    def work(self) -> None:
        self._service.race(self.job, self._path, self._text, self._settings)

    def _draw(self, screen: Screen) -> Screen:
        return replace(super()._draw(screen), race=views.race(self._text, self.job.runs, self._service.tokenizer))


class Searching(Task):
    def work(self) -> None:
        self._service.search(self.job, self._visit, self._path, self._text, self._settings)

    def _draw(self, screen: Screen) -> Screen:
        return replace(screen, hits=self.job.hits)


class Locating(Task):
    def __init__(
        self, service: "Service", visit: "Visit", path: str, text: str, settings: Settings, shape: str, writer: str
    ) -> None:
        super().__init__(service, visit, path, text, settings)
        self._shape, self._writer = shape, writer

    def work(self) -> None:
        self._service.locate(self.job, self._visit, self._path, self._text, self._shape, self._writer, self._settings)

    def _draw(self, screen: Screen) -> Screen:
        return replace(super()._draw(screen), found=self.job.found)
