"""What each form of reply has to do with a request's deltas."""

import json
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from parallelvlm.server.choice import Delta
from parallelvlm.server.errors import ApiError


class Reply(Protocol):
    """`add` and `ended` give the events of a stream."""

    @property
    def whole(self) -> Callable[[], dict[str, Any]] | None:
        """What makes the body, once every delta has been added. None for a reply that is streamed."""

    def add(self, delta: Delta) -> Iterable[str]: ...
    def ended(self, error: ApiError | None) -> Iterable[str]: ...


def event(data: object, name: str | None = None) -> str:
    """A server-sent event. It is ASCII, since a message may quote text that UTF-8 cannot hold."""
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"
