"""From a client's URL to a file, as far as the server's options allow. By default that is `data:` URLs alone."""

import io
import os
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import anyio
import httpx

from parallelvlm.server.errors import ApiError
from parallelvlm.server.options import ServerOptions

MAX_REDIRECTS = 5


def is_allowed(path: Path, options: ServerOptions) -> bool:
    """Whether it leads to a file in the allowed folder. A folder is not allowed, since its frames might be links."""
    folder, real = options.allowed_local_media_path, Path(os.path.realpath(path))
    return folder is not None and real.is_relative_to(folder.resolve()) and real.is_file()


def local_file(url: str, where: str, options: ServerOptions) -> Path:
    """Links are resolved first. A file outside the folder gets the same error whether or not it exists."""
    if not options.allowed_local_media_path:
        raise ApiError(400, f"{where} is a local file, which needs --allowed-local-media-path", where)
    try:
        parts = urlsplit(url)
        path = Path(os.path.realpath(url2pathname(parts.path)))
        is_local = parts.netloc in ("", "localhost") and parts.path.startswith("/")
        if is_local and is_allowed(path, options):
            return path
    except (OSError, ValueError):
        pass
    raise ApiError(400, f"{where} is not a file in the folder that the server allows", where)


class Fetcher:
    """All that one request downloads, within one limit on bytes and one on time."""

    def __init__(self, client: httpx.AsyncClient, options: ServerOptions) -> None:
        self._client, self._options, self._bytes = client, options, 0
        self._deadline = anyio.current_time() + options.transfer_seconds

    async def locate(self, url: str, where: str) -> str | Path | io.BytesIO:
        """A data: URL stays as it is, to be decoded on a thread."""
        if url.startswith("data:"):
            return url
        if url.startswith("file:"):
            return local_file(url, where, self._options)
        if url.lower().startswith(("http://", "https://")):
            return await self.fetch(url, where)
        raise ApiError(400, f"the URL in {where} must start with data:, file:, http: or https:", where)

    async def fetch(self, url: str, where: str) -> io.BytesIO:
        try:
            with anyio.fail_after(self._deadline - anyio.current_time()):
                return await self._follow(url, where)
        except TimeoutError:
            problem = f"it took more than {self._options.transfer_seconds:g} seconds"
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            problem = type(error).__name__
        raise ApiError(400, f"cannot fetch {where}: {problem}", where)

    async def _follow(self, url: str, where: str) -> io.BytesIO:
        """Redirects are followed here, because httpx would neither check their hosts nor bound their bodies."""
        address = httpx.URL(url)
        for _ in range(1 + MAX_REDIRECTS):
            self._check(address, where)
            # A request that the client has not built has no cookies from another one's responses.
            request = httpx.Request(
                "GET", address, headers={"Accept-Encoding": "identity", "User-Agent": "parallelvlm"}
            )
            response = await self._client.send(request, stream=True)
            try:
                if not response.next_request:
                    return await self._read(response, where)
                address = response.next_request.url
            finally:
                await response.aclose()
        raise ApiError(400, f"cannot fetch {where}: it has more than {MAX_REDIRECTS} redirects", where)

    def _check(self, address: httpx.URL, where: str) -> None:
        allowed = {domain.lower() for domain in self._options.allowed_media_domains}
        if address.scheme not in ("http", "https") or address.host not in allowed:
            raise ApiError(
                400, f"{where} leads to {address.host!r:.100}, which is not in --allowed-media-domains", where
            )
        if not 0 <= (address.port or 0) < 2**16:
            raise ApiError(400, f"{where} leads to a port that does not exist", where)

    async def _read(self, response: httpx.Response, where: str) -> io.BytesIO:
        if response.status_code != httpx.codes.OK:
            raise ApiError(400, f"cannot fetch {where}: the status is {response.status_code}", where)
        self._check_size(int(response.headers.get("Content-Length", 0)), where)
        file = io.BytesIO()
        file.name = where
        async for piece in response.aiter_raw():
            self._check_size(len(piece), where)
            self._bytes += file.write(piece)
        return file

    def _check_size(self, more: int, where: str) -> None:
        if self._bytes + more > self._options.max_bytes:
            raise ApiError(
                413, f"with {where}, the media are over the limit of {self._options.max_body_mb:g} MB", where
            )
