"""Who may use the server: its keys, the names that it answers to, and the web pages that may call it."""

import secrets
from ipaddress import ip_address
from urllib.parse import urlsplit

from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware

from parallelvlm.server.errors import ApiError
from parallelvlm.server.metrics import Metrics
from parallelvlm.server.options import ServerOptions

LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")  # the last two from a container


class Access:
    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self._options, self._metrics = options, metrics

    async def client(self, http: Request) -> str | None:
        """Who is asking: the number of a key, or with no keys an address. None stands for this machine."""
        scheme, _, given = http.headers.get("Authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.encode(), key.encode()) for key in self._options.api_keys]
        if matches and not (scheme.lower() == "bearer" and any(matches)):
            self._metrics.requests.labels(401).inc()
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
        if matches:
            return f"key {matches.index(True)}"
        address = http.client.host if http.client else "localhost"
        return None if _is_local(f"[{address}]" if ":" in address else address, "localhost") else address

    async def check_host(self, http: Request) -> None:
        """A web page can point a name of its own at 127.0.0.1, and a browser then lets it read the replies."""
        host, own_name = http.headers.get("Host", "localhost"), self._options.loopback_name
        if own_name and not self._options.api_keys and not _is_local(host, own_name):
            self._metrics.requests.labels(403).inc()
            remedy = "use localhost or 127.0.0.1, or start the server with --api-key"
            raise ApiError(403, f"this server does not answer to the host {host!r:.100}; {remedy}")

    def allow_origins(self, app: FastAPI) -> None:
        if origins := self._options.origins:
            app.add_middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After"],
            )


def _is_local(host: str, own_name: str) -> bool:
    """Whether a `Host` header names this machine in a way that DNS cannot change."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name in (*LOCAL_NAMES, own_name.lower()) or name.endswith(".localhost"):
            return True
        return ip_address(name).is_loopback or ip_address(name).is_unspecified
    except ValueError:
        return False
