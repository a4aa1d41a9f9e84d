"""What all requests share: the decoder and its thread, the threads that read media, and the count of places."""

from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial

import httpx

from parallelvlm import VideoSpecDecoder
from parallelvlm.decoder import chooser_of, transcriber_of
from parallelvlm.models.spelling import Speller
from parallelvlm.server.errors import ApiError
from parallelvlm.server.fetch import is_allowed
from parallelvlm.server.forwarding import routing_warnings
from parallelvlm.server.media_cache import MediaCache
from parallelvlm.server.metrics import Metrics
from parallelvlm.server.options import ServerOptions
from parallelvlm.server.worker import Worker

# Each kind of work has threads of its own, so that no request queues behind a slower kind. Their counts bound memory.
THREADS = {"text": 2, "pictures": 2, "videos": 8}


class Service:
    def __init__(self, decoder: VideoSpecDecoder, options: ServerOptions) -> None:
        self.decoder, self.options, self.metrics = decoder, options, Metrics()
        self.tokenizer, self._taken = decoder.processor.tokenizer, 0
        self.spell, self.template = Speller(self.tokenizer), chooser_of(decoder).template
        self.media_cache = MediaCache(options)
        self.transcriber = transcriber_of(decoder).limited(
            partial(is_allowed, options=options), options.max_sound_seconds
        )
        if options.transcribes:  # now, so that no request waits for it
            self.transcriber.load(options.speech.with_named_model())
        self.worker = Worker()
        self.threads = {kind: ThreadPoolExecutor(count, f"parallelvlm-{kind}") for kind, count in THREADS.items()}
        self.client = httpx.AsyncClient(timeout=None)  # a `Fetcher` has a deadline of its own

    @asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        with routing_warnings(), self.worker, ExitStack() as pools:
            for pool in self.threads.values():
                pools.enter_context(pool)
            async with self.client:
                yield

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Only the event loop calls it."""
        if self._taken + count > self.options.max_requests:
            problem = f"the server already has its limit of {self.options.max_requests} requests; try again soon"
            raise ApiError(429, problem, code="rate_limit_exceeded")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count
