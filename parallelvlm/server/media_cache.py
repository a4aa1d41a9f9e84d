"""The media that clients have given a `uuid`, so that a later request need not send them again."""

from collections.abc import Hashable
from typing import NamedTuple

from parallelvlm.runtime.lru import LruCache
from parallelvlm.server.errors import ApiError
from parallelvlm.server.options import ServerOptions

ENTRY_BYTES = 1024  # for its key


class Remembered(NamedTuple):
    url: str  # a data: URL has the medium itself, and any other is checked and read anew each time

    @property
    def nbytes(self) -> int:
        return ENTRY_BYTES + len(self.url)


class MediaCache:
    def __init__(self, options: ServerOptions) -> None:
        self._urls, self._max_bytes = LruCache(options.media_cache_mb * 2**20), options.max_bytes

    def url(self, given: str, uuid: str | None, scope: Hashable, where: str) -> str:
        """A URL that is given always counts, and replaces what the `uuid` stood for."""
        if given:
            if uuid:
                self._urls.put((scope, uuid), Remembered(given))
            return given
        if not uuid:
            raise ApiError(400, f"{where} needs a URL or a uuid", where)
        if known := self._urls.get((scope, uuid)):
            return str(known.url)
        miss = ApiError(
            400, f"this server does not have the uuid of {where}; send its URL too", where, "media_not_found"
        )
        miss.headers = {"X-Max-Body-Bytes": str(self._max_bytes)}  # so that a client need not try what is too large
        raise miss
