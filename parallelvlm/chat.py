"""A conversation about one video."""

import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, overload

from typing_extensions import Unpack

from parallelvlm.answer import Answer, OnProgress
from parallelvlm.engine.call import Call, check_on_progress, run
from parallelvlm.engine.prefix import Tail
from parallelvlm.engine.request import Request
from parallelvlm.errors import OptionError, ParallelVLMError
from parallelvlm.models.template import next_turn
from parallelvlm.options import AnswerKeywords, GenerationOptions, check_text
from parallelvlm.options.declaring import check_keywords
from parallelvlm.prompts.history import Turn, as_record
from parallelvlm.prompts.session import VideoSession
from parallelvlm.stream import Stream
from parallelvlm.system.storage import write_json


class Chat:
    """Made by `VideoSpecDecoder.chat`. The video is encoded for the first question; later ones extend its cache."""

    def __init__(self, session: VideoSession, turns: list[Turn]) -> None:
        self._session, self._turns = session, turns
        self._tail: Tail | None = None  # the rows of its turns, held here so that the cache's bound cannot drop them
        self._latest: Callable[[], Call | None] = lambda: None  # the call that began last, weakly
        self._beginning = threading.Lock()
        self._asking = threading.RLock()  # makes `ask` from several threads take turns
        session.hold_prefix()

    @property
    def history(self) -> list[Turn]:
        """Each question with its answer. A turn that failed or was cancelled is not among them."""
        return list(self._turns)

    def to_dict(self) -> dict[str, Any]:
        """The history in plain values, for JSON. `VideoSpecDecoder.chat` takes it as `history`."""
        return as_record(self._turns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_dict` as JSON. `VideoSpecDecoder.chat` takes the path as `history`."""
        if not isinstance(path, str | os.PathLike) or Path(path).expanduser().is_dir():
            raise OptionError(f"a chat is saved to the path of a file; got {path!r}")
        write_json(Path(path).expanduser(), self.to_dict())

    def prepare(self, on_progress: OnProgress | None = None, stop: threading.Event | None = None) -> None:
        """Encodes and prefills the video and the history now, so that the next question need not.

        Other threads may ask meanwhile. Questions about other videos go first, and one about this video waits only for
        what is left. Setting `stop` makes it raise `Cancelled`.
        """
        check_on_progress(on_progress)
        if self._session.depends_on_question:
            return
        turns = self.history
        call = self._session.preparing_call(turns, on_progress)

        def end(request: Request, _: Answer | None) -> None:
            if request.tail and len(self._turns) == len(turns):
                self._tail = request.tail

        call.on_end = end
        run(call, stop=stop)

    @overload
    def ask(self, question: str, **options: Unpack[AnswerKeywords]) -> Answer: ...
    @overload
    def ask(self, question: list[str] | tuple[str, ...], **options: Unpack[AnswerKeywords]) -> list[Answer]: ...

    def ask(
        self, question: str | list[str] | tuple[str, ...], **options: Unpack[AnswerKeywords]
    ) -> Answer | list[Answer]:
        """Takes the options of `stream`. A list of questions is asked one after another."""
        with self._asking:
            if not isinstance(question, list | tuple):
                return run(self._call(question, options))[0]
            for each in question:
                check_text("question", each)
            return [run(self._call(each, options))[0] for each in question]

    def stream(self, question: str, **options: Unpack[AnswerKeywords]) -> Stream:
        return Stream(self._call(question, options))

    def _call(self, question: str, options: AnswerKeywords) -> Call:
        check_keywords(options, AnswerKeywords)
        check_text("question", question)
        generation = GenerationOptions.among(options)
        turns = self.history
        session = self._session.about(next_turn(turns, question, self._session.options.system))
        call = session.next_call(turns, question, generation, options.get("on_progress"))
        own = weakref.ref(call)

        def begin() -> None:
            with self._beginning:
                if (latest := self._latest()) and latest.is_running:
                    raise ParallelVLMError("this chat is still answering; finish or close its other stream first")
                if len(self._turns) != len(turns):
                    raise ParallelVLMError("this chat has moved on since the stream was made; ask again")
                self._latest = own

        def end(request: Request, answer: Answer | None) -> None:
            if answer and answer.finish_reason != "cancelled" and self._latest is own:
                self._turns, self._tail = [*turns, (question, answer)], request.tail

        call.on_start, call.on_end = begin, end
        return call
