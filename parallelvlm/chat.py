"""A conversation about one video."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.models.template import Template
from parallelvlm.options import GenerationOptions, check_text
from parallelvlm.session import VideoSession
from parallelvlm.stats import Answer, Monitor, OnProgress
from parallelvlm.stream import Deliver, Pieces, Stream, drain

Turn = tuple[str, Answer | str]
History = Iterable[Turn] | Iterable[Mapping[str, str]]


class Chat:
    """Made by `VideoSpecDecoder.chat`. The video is encoded for the first question; later ones extend its cache."""

    def __init__(self, subject: VideoSession, template: Template, turns: list[Turn]) -> None:
        self._subject, self._template, self._turns = subject, template, turns
        self._answering = threading.Lock()  # held while an answer is being written
        self._asking = threading.Lock()  # makes `ask` from several threads take turns

    @property
    def history(self) -> list[Turn]:
        """Each question with its answer. A turn that failed or was cancelled is not among them."""
        return list(self._turns)

    @overload
    def ask(self, question: str, **options: Any) -> Answer: ...
    @overload
    def ask(self, question: list[str] | tuple[str, ...], **options: Any) -> list[Answer]: ...

    def ask(self, question: str | list[str] | tuple[str, ...], **options: Any) -> Answer | list[Answer]:
        """Takes the options of `stream`. A list of questions is asked one after another."""
        with self._asking:
            if not isinstance(question, list | tuple):
                return drain(self.stream(question, **options))
            for each in question:
                check_text("question", each)
            return [drain(self.stream(each, **options)) for each in question]

    def stream(self, question: str, *, on_progress: OnProgress | None = None, **options: Any) -> Stream:
        check_text("question", question)
        checked, turns = GenerationOptions.named(options), self.history
        questions = [*(asked for asked, _ in turns), question]
        later: list[int] = []
        for (_, answer), following in zip(turns, questions[1:], strict=True):
            later += self._template.follow_up(answer.token_ids if isinstance(answer, Answer) else answer, following)
        work = self._subject.ask(questions[0], checked, Monitor(on_progress), later)

        def write(deliver: Deliver) -> Pieces:
            def record(answer: Answer) -> None:
                if answer.finish_reason != "cancelled":
                    self._turns.append((question, answer))
                deliver(answer)

            if not self._answering.acquire(blocking=False):
                raise ParallelVLMError("this chat is still answering; finish or close its other stream first")
            try:
                if len(self._turns) != len(turns):
                    raise ParallelVLMError("this chat has moved on since the stream was made; ask again")
                yield from work(record)
            finally:
                self._answering.release()

        return Stream(write)


def read_history(history: History) -> list[Turn]:
    """Takes (question, answer) pairs, or messages with the roles user and assistant in turn."""
    problem = OptionError("history must be (question, answer) pairs, or user and assistant messages in turn")
    if isinstance(history, str) or not isinstance(history, Iterable):
        raise problem
    items: list[Any] = list(history)
    if all(isinstance(item, Mapping) for item in items):
        if [item.get("role") for item in items] != ["user", "assistant"] * (len(items) // 2):
            raise problem
        texts = [item.get("content") for item in items]
        items = list(zip(texts[::2], texts[1::2], strict=True))
    for item in items:
        if isinstance(item, str) or not (isinstance(item, Sequence) and len(item) == 2):
            raise problem
        check_text("a question in history", item[0])
        if not isinstance(item[1], Answer) and item[1] != "":
            check_text("an answer in history", item[1])
    return [(question, answer) for question, answer in items]
