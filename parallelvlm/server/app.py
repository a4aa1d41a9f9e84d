"""The routes."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from parallelvlm import VideoSpecDecoder
from parallelvlm.server.choice import Delta
from parallelvlm.server.completion import Completion
from parallelvlm.server.errors import ApiError
from parallelvlm.server.options import ServerOptions
from parallelvlm.server.replies import Reply
from parallelvlm.server.service import Service

LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")  # the last two from a container
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx


def _json(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote text that UTF-8 cannot hold."""
    return Response(json.dumps(body), status, headers, "application/json")


def _event(data: object) -> str:
    return f"data: {json.dumps(data)}\n\n"


async def _events(reply: Reply, first: Delta, rest: AsyncIterator[Delta]) -> AsyncIterator[str]:
    try:
        yield _event(reply.chunk(first))
        async for delta in rest:
            yield _event(reply.chunk(delta))
        for chunk in reply.last_chunks():
            yield _event(chunk)
    except ApiError as error:  # the status has been sent
        yield _event(error.body)
    yield "data: [DONE]\n\n"


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # an unknown route or method
        return _json(ApiError(error.status_code, error.detail).body, error.status_code, error.headers)
    known = ApiError.of(error)
    return _json(known.body, known.status, known.headers)


def _is_local(host: str, own_name: str) -> bool:
    """Whether a `Host` header names this machine in a way that DNS cannot change."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        if name in (*LOCAL_NAMES, own_name.lower()) or name.endswith(".localhost"):
            return True
        return ip_address(name).is_loopback or ip_address(name).is_unspecified
    except ValueError:
        return False


def create_app(decoder: VideoSpecDecoder, options: ServerOptions) -> FastAPI:
    service = Service(decoder, options)
    card = {"id": options.served_model_name, "object": "model", "created": int(time.time()), "owned_by": "parallelvlm"}

    async def authorize(http: Request) -> None:
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        if options.api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode(), options.api_key.encode())
        ):
            service.metrics.requests.labels(401).inc()
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def check_host(http: Request) -> None:
        """A web page can point a name of its own at 127.0.0.1, and a browser then lets it read the replies."""
        host = http.headers.get("Host", "localhost")
        if options.loopback_name and not options.api_key and not _is_local(host, options.loopback_name):
            service.metrics.requests.labels(403).inc()
            remedy = "use localhost or 127.0.0.1, or start the server with --api-key"
            raise ApiError(403, f"this server does not answer to the host {host!r:.100}; {remedy}")

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException), _refusal)
    app = FastAPI(
        lifespan=service.running, openapi_url=None, exception_handlers=handlers, dependencies=[Depends(check_host)]
    )
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])

    @v1.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        completion = Completion(service, http)
        deltas = completion.deltas()
        first = await anext(deltas)  # until then, an error can still have its own status
        if completion.is_streamed:
            return StreamingResponse(_events(completion.reply, first, deltas), 200, STREAM_HEADERS, "text/event-stream")
        async for _ in deltas:
            pass
        return _json(completion.reply.whole())

    @v1.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != options.served_model_name:
            raise ApiError(404, f"this server has no model {name!r:.100}", "model", "model_not_found")
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        if not service.worker.is_alive:
            raise ApiError(503, "the engine has stopped; the log has the cause")
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(v1)
    return app
