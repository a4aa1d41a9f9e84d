"""Posts events to an address, in order and on a thread of its own, so that a slow receiver holds up no camera."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from queue import Queue
from typing import Any
from urllib.parse import unquote

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError

from parallelvlm.errors import OptionError, printable
from parallelvlm.live.address import as_url

MAX_WAITING = 1000
TIMEOUT_SECONDS, CLOSING_SECONDS, POLL_SECONDS = 10, 5, 0.1
RETRY = urllib3.Retry(  # at once, and then after 2, 4 and 8 s
    total=4,
    backoff_factor=1,
    status_forcelist={408, 429, 500, 502, 503, 504},
    allowed_methods=None,
    raise_on_status=False,
    respect_retry_after_header=False,  # it may ask for hours
)

log = logging.getLogger("parallelvlm.live")


class Webhook:
    """Its messages name only the host, since the rest of such an address is often its secret."""

    def __init__(self, address: str) -> None:
        url = None
        with suppress(LocationParseError):
            url = urllib3.util.parse_url(as_url(address))
        if not (url and url.scheme in ("http", "https") and url.host):
            raise OptionError("the webhook must be an http or https address")
        self._url, self._host = url._replace(auth=None).url, printable(url.host)
        self._headers = (
            urllib3.make_headers(basic_auth=unquote(url.auth), basic_auth_encoding="utf-8") if url.auth else {}
        )
        self._waiting: Queue[Mapping[str, Any] | None] = Queue()
        self._thread = threading.Thread(target=self._run, name="parallelvlm-webhook", daemon=True)

    @contextmanager
    def running(self, is_in_a_hurry: Callable[[], bool]) -> Iterator[None]:
        """At the end it posts what is waiting, but after an error or in a hurry only for a few seconds."""
        self._thread.start()
        try:
            yield
            while self._waiting.unfinished_tasks and not is_in_a_hurry():
                time.sleep(POLL_SECONDS)
        finally:
            self._waiting.put(None)
            self._thread.join(CLOSING_SECONDS)
            if self._thread.is_alive():
                log.warning("the webhook at %s has not got the last events (%d)", self._host, self._waiting.qsize())

    def send(self, record: Mapping[str, Any]) -> None:
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(record)
        else:
            log.warning("the webhook at %s did not get an event: %d are waiting already", self._host, MAX_WAITING)

    def _run(self) -> None:
        with urllib3.PoolManager(headers=self._headers, retries=RETRY, timeout=TIMEOUT_SECONDS) as pool:
            for record in iter(self._waiting.get, None):
                if problem := self._post(pool, record):
                    log.warning("the webhook at %s did not get an event: %s", self._host, problem)
                self._waiting.task_done()

    def _post(self, pool: urllib3.PoolManager, record: Mapping[str, Any]) -> str | None:
        try:
            response = pool.request("POST", self._url, json=record, redirect=False, preload_content=False)
        except HTTPError as error:  # its message has the address in it
            return type(getattr(error, "reason", None) or error).__name__
        response.close()
        return None if response.status < 300 else f"it answered with status {response.status}"
