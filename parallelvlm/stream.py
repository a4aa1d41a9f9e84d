"""An answer as it is written."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain
from typing import NamedTuple

from parallelvlm.answer import Answer, Logprob, ToolCall
from parallelvlm.engine.call import Call
from parallelvlm.engine.detokenizer import AnswerText
from parallelvlm.errors import ParallelVLMError


class _Pieces(chain):  # type: ignore[type-arg]
    """A generator with a `close` of our choosing, which `yield from` calls. Its `__next__` is in C."""

    close: Callable[[], None]


class Stream(Iterator[str], AsyncIterator[str]):
    """Pieces of text, in whole characters, that join to `answer.text`. Work begins when the first is asked for."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._reading = threading.RLock()  # `close` may come from another thread, or from `on_progress`
        self._is_closing = False
        self._unread = ""  # text that was taken from the call, and not yet given out
        self._thread: ThreadPoolExecutor | None = None  # for `async for`

    def __iter__(self) -> Iterator[str]:
        pieces = _Pieces(self._closing_on_error())
        pieces.close = self.close
        return pieces

    def _closing_on_error(self) -> Iterator[str]:
        """Ctrl-C can strike on the way into `__next__`, and its traceback would then keep an open stream alive."""
        try:
            while (piece := next(self, None)) is not None:
                yield piece
        except GeneratorExit:  # a loop was left, and another may go on
            raise
        except BaseException:
            self.close()
            raise

    def __next__(self) -> str:
        if piece := self._read(self._take_text):
            return piece
        raise StopIteration

    def _take_text(self) -> str:
        piece, self._unread = self._unread, ""
        return piece

    def reasoning_pieces(self) -> Iterator[str]:
        """Pieces that join to `answer.reasoning`. They end where the text begins, which the stream itself gives."""
        given = ""

        def fresh() -> str:
            return (self.reasoning or "")[len(given) :]

        while self._read(lambda: fresh() or self._call.written.text) and (piece := fresh()):
            given += piece
            yield piece

    def _read(self, wanted: Callable[[], str]) -> str:
        """Takes events until `wanted` gives something, or there are no more."""
        call = self._call
        with self._reading:
            try:
                call.start()
                while not (piece := wanted()) and call.request and not self._is_closing:
                    call.engine.wait(lambda: self._is_closing or call.has_news(streaming=True))
                    if not self._is_closing:
                        self._unread += call.take()
                return piece
            except BaseException:
                call.close()
                raise

    def close(self) -> None:
        """Cancels the work. What has been read so far becomes the `answer`."""
        self._is_closing = True
        with self._reading:
            self._call.close()
        if thread := self._thread:
            self._thread = None
            thread.shutdown(wait=False)  # this may be that thread

    @property
    def answer(self) -> Answer:
        if not self._call.answer:
            raise ParallelVLMError("this stream has no answer: it is still running, or ended before its first token")
        return self._call.answer

    @property
    def reasoning(self) -> str | None:
        """The reasoning that has been read so far."""
        return self._call.written.reasoning

    @property
    def token_ids(self) -> list[int]:
        """Those that have been read so far."""
        return list(self._call.tokens)

    @property
    def logprobs(self) -> list[Logprob]:
        """The log-probabilities of the tokens so far, if they were asked for."""
        return list(self._call.logprobs)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that have been read whole so far."""
        return list(self._call.written.calls)

    @property
    def written(self) -> AnswerText:
        """Says which tokens are text, reasoning or calls. The server needs it for `logprobs` and stop strings."""
        return self._call.written

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._call.close(wait=False)

    async def __anext__(self) -> str:
        """It waits on a thread of its own: in the loop's pool, a few long prefills would hold up every other stream."""
        self._thread = self._thread or ThreadPoolExecutor(1, "parallelvlm-stream")
        try:
            piece = await asyncio.wrap_future(self._thread.submit(copy_context().run, lambda: next(self, None)))
        except BaseException:  # the task was cancelled, or the request failed
            await self.aclose()
            raise
        if piece is None:
            await self.aclose()
            raise StopAsyncIteration
        return str(piece)

    async def aclose(self) -> None:
        """`close`, without blocking the loop."""
        self._is_closing = True
        thread, self._thread = self._thread or ThreadPoolExecutor(1, "parallelvlm-stream"), None
        await asyncio.shield(asyncio.wrap_future(thread.submit(self.close)))
        thread.shutdown()

    async def __aenter__(self) -> "Stream":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Update(NamedTuple):
    stream: Stream
    text: str = ""
    has_ended: bool = False  # it then has its `answer`, or this has its error
    error: Exception | None = None
    reasoning: str = ""  # what is new of it, which comes before any text
    tool_calls: Sequence[ToolCall] = ()  # the new ones


class StreamGroup:
    """Streams of one decoder, which one thread reads together. They may join and leave at any time."""

    def __init__(self) -> None:
        self._calls: dict[Stream, Call] = {}

    def __len__(self) -> int:
        return len(self._calls)

    def add(self, stream: Stream) -> None:
        self._calls[stream] = stream._call
        stream._call.start()

    def remove(self, stream: Stream) -> None:
        """Cancels it, unless it has ended."""
        if self._calls.pop(stream, None):
            stream.close()

    def poll(self, until: Callable[[], bool] = bool) -> Iterator[Update]:
        """Steps the engine until a stream has news or `until` holds. One that has ended leaves the group."""
        calls = dict(self._calls)
        engine = next(iter(calls.values())).engine
        engine.wait(lambda: until() or any(call.has_news(streaming=True) for call in calls.values()))
        for stream, call in calls.items():
            text, error = "", None
            known_reasoning, known_calls = len(stream.reasoning or ""), len(stream.tool_calls)
            try:
                while call.request and call.has_news(streaming=True):
                    text += call.take()
            except Exception as raised:
                error = raised
            if has_ended := bool(error or not call.request):
                self.remove(stream)
            reasoning, tool_calls = (stream.reasoning or "")[known_reasoning:], stream.tool_calls[known_calls:]
            if reasoning or text or tool_calls or has_ended:
                yield Update(stream, text, has_ended, error, reasoning, tool_calls)

    def __enter__(self) -> "StreamGroup":
        return self

    def __exit__(self, *_: object) -> None:
        for stream in list(self._calls):
            self.remove(stream)
