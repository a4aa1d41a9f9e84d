"""`ask` and `chat` through a server. Neither PyTorch nor transformers is imported."""

import argparse
import json
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import fields
from typing import Any

from parallelvlm.answer import Answer, OnProgress, Progress
from parallelvlm.console.answer_json import answer_from_json
from parallelvlm.console.arguments import chosen, flag, given
from parallelvlm.console.connection import Connection, Events, Refused, UnknownVideo
from parallelvlm.console.upload import Upload
from parallelvlm.errors import OptionError, ParallelVLMError, printable
from parallelvlm.options import (
    QUESTION,
    DraftOptions,
    FrameOptions,
    GenerationOptions,
    HubOptions,
    PromptOptions,
    RedundancyOptions,
    ScoringOptions,
    WeightOptions,
    check_text,
)
from parallelvlm.options.speech import SpeechOptions

URL_BYTES = 32  # what a body needs for a data: URL, besides the data
SERVERS_OWN = (
    *("device", "dtype", "precision", "device_map", "tensor_parallel", "draft_model", "draft_device"),
    *("reader", "speech_model"),
    *(each.name for kind in (WeightOptions, HubOptions, DraftOptions, ScoringOptions) for each in fields(kind)),
)


class RemoteStream:
    """An answer from a server, with as much of `Stream`'s interface as the command needs."""

    answer: Answer  # once it has been read to its end

    def __init__(self, events: Events, on_progress: OnProgress | None, on_end: Callable[[Answer, str], object]) -> None:
        self._events, self._on_progress, self._on_end = events, on_progress, on_end
        self.reasoning, self._unread, self._has_ended = "", "", False

    def __enter__(self) -> "RemoteStream":
        return self

    def __exit__(self, *_: object) -> None:
        self._events.close()

    def reasoning_pieces(self) -> Iterator[str]:
        while not (self._unread or self._has_ended):
            if piece := self._take():
                yield piece

    def __iter__(self) -> Iterator[str]:
        while self._unread or not self._has_ended:
            if piece := self._unread:
                self._unread = ""
                yield piece
            else:
                self._take()

    def _take(self) -> str:
        """Handles the next event, and returns its reasoning."""
        event = next(self._events)
        if "warning" in event:
            warnings.warn(event["warning"], stacklevel=1)
        if "progress" in event and self._on_progress:
            self._on_progress(Progress(*event["progress"]))
        self._unread += event.get("text", "")
        self.reasoning += (reasoning := str(event.get("reasoning", "")))
        if "answer" in event:
            self.answer, self._has_ended = answer_from_json(event["answer"]), True
            self._on_end(self.answer, event["basis"])
        return reasoning


class Remote:
    """Questions about one video. In a chat, each has the earlier turns before it."""

    def __init__(self, arguments: argparse.Namespace, is_chat: bool) -> None:
        _refuse_servers_own(arguments)
        options: dict[str, Any] = {}
        for kind in (FrameOptions, RedundancyOptions, PromptOptions, GenerationOptions):
            options |= given(arguments, kind)
        speech = chosen(arguments, SpeechOptions)
        self._connection, self._video = Connection(arguments.server), Upload(arguments.video)
        subtitles = self._video.subtitles(speech)
        subtitles = subtitles and subtitles.between(*chosen(arguments, FrameOptions).time_range)
        self._history: list[dict[str, Any]] = []
        self._basis = ""
        self._body: dict[str, Any] = {
            "model": None if arguments.model is arguments.default_of("model") else arguments.model,
            "is_chat": is_chat,
            "stop_strings": options.pop("stop_strings", None),
            "options": options,
            "transcript": speech.transcript if speech.is_looked_for else "none",
            "subtitles": subtitles and {"origin": subtitles.origin, "cues": json.dumps(list(subtitles))},
            "language": speech.language,
            "max_transcript_tokens": speech.max_transcript_tokens,
        }

    def stream(self, question: str, on_progress: OnProgress | None = None) -> RemoteStream:
        check_text("question", question)

        def end(answer: Answer, basis: str) -> None:
            ids = " ".join(map(str, answer.token_ids))
            said = {"content": answer.text, "reasoning_content": answer.reasoning, "token_ids": ids}
            self._history = [*self._history, {"role": "user", "content": question}, {"role": "assistant", **said}]
            self._basis = basis

        return RemoteStream(self._events(question=question, history=self._history), on_progress, end)

    def basis(self, _: Answer) -> str:
        """What the latest answer was made from, in the server's words."""
        return self._basis

    def prepare(self, stop: threading.Event) -> None:
        """Has the server encode the video, by asking for one token about it."""
        options = self._body["options"] | {"max_new_tokens": 1, "min_new_tokens": None}
        if options.get("select") != "question":
            with closing(self._events(question=QUESTION, options=options)) as events:
                next(event for event in events if "answer" in event or stop.is_set())

    def _events(self, **asked: Any) -> Events:
        """The video is sent only if the server does not have it."""
        named = {"name": printable(self._video.name), "uuid": self._video.uuid}
        body = self._body | asked | {"video": named}
        try:
            yield from self._connection.ask(body)
        except UnknownVideo as unknown:
            room = (unknown.max_body_bytes - len(json.dumps(body)) - URL_BYTES) // 4 * 3  # in base64
            if self._video.size <= room:
                yield from self._connection.ask(body | {"video": named | {"url": self._video.data_url()}})
            else:
                yield from self._by_its_path(body, room)

    def _by_its_path(self, body: dict[str, Any], room: int) -> Events:
        """Names a video that is too large to send by its path. The server may be allowed to read it there."""
        video = self._video
        try:
            if video.path:
                yield from self._connection.ask(body | {"video": {"url": video.path.resolve().as_uri()}})
                return
        except Refused as refusal:
            if refusal.param != "video":
                raise
        problem = f"{video.name} has {video.size / 2**20:,.1f} MB, and the server takes {max(room, 0) / 2**20:,.1f}"
        remedy = "start it with a larger --max-body-mb, or with the video's folder as --allowed-local-media-path"
        raise ParallelVLMError(f"{problem}; {remedy}")


def _refuse_servers_own(arguments: argparse.Namespace) -> None:
    for name in SERVERS_OWN:
        if getattr(arguments, name) is not arguments.default_of(name):
            remedy = "leave it out, or give --server '' to answer without a server"
            raise OptionError(
                f"{flag(name)} is not for a client of the server at {arguments.server} to choose; {remedy}"
            )
