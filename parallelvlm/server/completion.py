"""One request, from its body to its last token. It runs as a task of its own, whether or not the client is reading."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request

from parallelvlm import Stream
from parallelvlm.server.body import SomeBody
from parallelvlm.server.choice import Choice, Delta
from parallelvlm.server.errors import ApiError
from parallelvlm.server.logprobs import TextLogprobs
from parallelvlm.server.reply import Reply
from parallelvlm.server.service import Service
from parallelvlm.video.cancelling import cancelled_by

Result = TypeVar("Result")
DISCONNECTED = 499  # nginx's status for it


class Work(NamedTuple):
    kind: str  # of the threads on which its media are read
    streams: Callable[[], list[Stream]]
    stops: Sequence[str] = ()
    has_logprobs: bool = False


class Completion(ABC, Generic[SomeBody]):
    """A subclass says what the body is, what the decoder is asked, and what form the reply has."""

    def __init__(self, service: Service, http: Request, client: str | None) -> None:
        """No two clients share a cache."""
        self._service, self._http, self._client, self._arrived = service, http, client, time.perf_counter()
        self._loop = asyncio.get_running_loop()
        self._out: asyncio.Queue[Delta | str | ApiError | None] = asyncio.Queue()  # None is the end
        self.reply: Reply  # it is set before the first news
        self._task = asyncio.create_task(self._run())

    @abstractmethod
    def _parse(self, body: bytes) -> tuple[SomeBody, Reply]: ...

    @abstractmethod
    async def _prepare(self, request: SomeBody) -> Work: ...

    async def news(self) -> AsyncIterator[str]:
        """The events of the reply's stream. They are empty for a reply that is given whole."""
        while item := await self._out.get():
            if isinstance(item, ApiError):
                raise item
            yield item if isinstance(item, str) else "".join(self.reply.add(item))

    def _notify(self, event: str) -> None:
        """Adds an event to the stream, from any thread."""
        self._put(self._out, event)

    def _put(self, queue: asyncio.Queue[Any], item: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(queue.put_nowait, item)

    async def _run(self) -> None:
        failure = None
        try:
            with ExitStack() as held:
                await self._answer(held)
        except (asyncio.CancelledError, ClientDisconnect):
            failure = ApiError(DISCONNECTED, "the client has disconnected")
        except Exception as error:
            failure = ApiError.of(error).without_frames()
        self._service.metrics.requests.labels(failure.status if failure else 200).inc()
        self._out.put_nowait(failure)

    async def _answer(self, held: ExitStack) -> None:
        service, metrics = self._service, self._service.metrics
        held.enter_context(service.places(1))  # before the body, so that the limit also bounds memory
        with metrics.waiting.track_inprogress():
            request = await self._request(held)
            held.enter_context(service.places(request.answers - 1))
            news, unfinished = await self._start(await self._prepare(request), held), request.answers
            del request  # it may hold a hundred megabytes of video
            delta = await _next(news)
        metrics.first_token.observe(time.perf_counter() - self._arrived)
        with metrics.running.track_inprogress():
            while unfinished := unfinished - self._pass_on(delta):
                delta = await _next(news)
        metrics.latency.observe(time.perf_counter() - self._arrived)

    def _pass_on(self, delta: Delta) -> bool:
        """Whether it ends its answer."""
        self._out.put_nowait(delta)
        if delta.answer:
            self._service.metrics.record(delta.answer.stats)
        return bool(delta.answer)

    async def _request(self, held: ExitStack) -> SomeBody:
        options, body = self._service.options, await self._body()
        held.callback(asyncio.create_task(self._cancel_on_disconnect()).cancel)
        request, self.reply = await self._on_thread("text", partial(self._parse, body))
        if request.model not in (None, options.served_model_name):
            problem = f"this server has the model {options.served_model_name}, and not {request.model!r:.100}"
            raise ApiError(404, problem, "model", "model_not_found")
        if request.answers > options.max_requests:
            raise ApiError(400, f"n is more than this server's limit of {options.max_requests} requests", "n")
        return request

    async def _body(self) -> bytes:
        options, headers, body = self._service.options, self._http.headers, bytearray()
        # A web page can send any other type to a server on its visitor's machine without asking first.
        if headers.get("Content-Type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        too_large = partial(ApiError, 413, f"the body is over this server's limit of {options.max_body_mb:g} MB")
        if int(headers.get("Content-Length", 0)) > options.max_bytes:
            raise too_large()
        with anyio.move_on_after(options.transfer_seconds):
            async for piece in self._http.stream():
                body += piece
                if len(body) > options.max_bytes:
                    raise too_large()
            return bytes(body)
        raise ApiError(408, f"the body took more than {options.transfer_seconds:g} seconds to arrive")

    async def _cancel_on_disconnect(self) -> None:
        while (await self._http.receive())["type"] != "http.disconnect":
            pass
        self._task.cancel()

    async def _start(self, work: Work, held: ExitStack) -> asyncio.Queue[Delta | Exception]:
        service, news = self._service, asyncio.Queue[Delta | Exception]()
        for index, stream in enumerate(await self._on_thread(work.kind, work.streams)):
            logprobs = TextLogprobs(service.spell) if work.has_logprobs else None
            choice = Choice(index, work.stops, service.tokenizer, partial(self._put, news), logprobs)
            service.worker.submit(stream, choice)
            held.callback(service.worker.cancel, stream)
        return news

    async def _on_thread(self, kind: str, work: Callable[[], Result]) -> Result:
        """If the client leaves meanwhile, whatever `work` is reading stops."""
        stop = threading.Event()

        def run() -> Result:
            with cancelled_by(stop):
                return work()

        try:
            return await self._loop.run_in_executor(self._service.threads[kind], run)
        finally:
            stop.set()


async def _next(news: asyncio.Queue[Delta | Exception]) -> Delta:
    if isinstance(item := await news.get(), Exception):
        raise item
    return item
