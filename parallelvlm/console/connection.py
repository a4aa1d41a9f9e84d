"""Requests to a server's `/v1/ask`, and the events that come back."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import urllib3

from parallelvlm.errors import OptionError, ParallelVLMError, causes, system_reason

CONNECT_SECONDS = 10
Events = Generator[dict[str, Any], None, None]


class UnknownVideo(ParallelVLMError):
    """The server does not have the video that was named by its uuid."""

    def __init__(self, max_body_bytes: int) -> None:
        super().__init__("the server does not have the video")
        self.max_body_bytes = max_body_bytes


class Refused(ParallelVLMError):
    def __init__(self, message: str, param: str | None) -> None:
        super().__init__(message)
        self.param = param


class Connection:
    """It goes through no proxy and follows no redirect, so the video and the key reach only the named server."""

    def __init__(self, address: str) -> None:
        try:
            url = urllib3.util.parse_url(address if "://" in address else f"http://{address}")
        except ValueError:
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host or url.auth or url.query:
            raise OptionError(f"--server takes an address such as http://127.0.0.1:8000; got {address}")
        self._address = url.url.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if keys := os.environ.get("PARALLELVLM_API_KEY", "").split():
            if not keys[0].isascii():
                raise OptionError("PARALLELVLM_API_KEY must be ASCII text")
            self._headers["Authorization"] = f"Bearer {keys[0]}"

    def ask(self, body: dict[str, Any]) -> Events:
        """Closing the generator closes the connection, at which the server stops."""
        with (
            self._reaching(),
            urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(CONNECT_SECONDS, read=None)) as pool,
        ):
            text = json.dumps(body).encode()
            with pool.request(
                "POST", f"{self._address}/v1/ask", body=text, headers=self._headers, preload_content=False
            ) as response:
                if response.status != 200 or not response.headers.get("Content-Type", "").startswith(
                    "text/event-stream"
                ):
                    raise self._refusal(response)
                for line in response:
                    if line.startswith(b"data: "):
                        if error := (event := json.loads(line.removeprefix(b"data: "))).get("error"):
                            raise Refused(error["message"], error["param"])
                        yield event
                    if "answer" in event:
                        return
        raise ParallelVLMError(f"the server at {self._address} stopped before the answer was complete")

    def _refusal(self, response: urllib3.BaseHTTPResponse) -> ParallelVLMError:
        try:
            error = response.json()["error"]
            code, refusal = error["code"], Refused(error["message"], error["param"])
        except (ValueError, KeyError, TypeError):
            code, refusal = None, None
        if not refusal or (response.status == 404 and not code):
            problem = f"{self._address} answered with the status {response.status}"
            return ParallelVLMError(f"{problem}; is it `parallelvlm serve`, of this version?")
        if code == "media_not_found":
            return UnknownVideo(int(response.headers["X-Max-Body-Bytes"]))
        return ParallelVLMError(f"{refusal}; set PARALLELVLM_API_KEY") if code == "invalid_api_key" else refusal

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.HTTPError as error:
            reason = system_reason([*causes(error)][-1])
            remedy = "start it with `parallelvlm serve`, or give --server '' to answer without one"
            raise ParallelVLMError(f"no connection to the server at {self._address} ({reason}); {remedy}") from error
