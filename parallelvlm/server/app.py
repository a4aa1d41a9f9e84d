"""The routes."""

import json
import time
from collections.abc import AsyncIterator, Mapping
from functools import cache
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from parallelvlm import VideoSpecDecoder, __version__
from parallelvlm.server.access import Access
from parallelvlm.server.ask import AskCompletion, AskRequest
from parallelvlm.server.body import Body
from parallelvlm.server.chat import ChatCompletion, ResponsesCompletion
from parallelvlm.server.chat_request import ChatRequest
from parallelvlm.server.completion import Completion
from parallelvlm.server.errors import ApiError
from parallelvlm.server.options import ServerOptions
from parallelvlm.server.responses_request import ResponsesRequest
from parallelvlm.server.service import Service

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
SCHEMA = "#/components/schemas/{model}"


def _json(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON response in ASCII, since a message may quote text that UTF-8 cannot hold."""
    return Response(json.dumps(body), status, headers, "application/json")


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # an unknown route or method
        return _json(ApiError(error.status_code, error.detail).body, error.status_code, error.headers)
    known = ApiError.of(error)
    return _json(known.body, known.status, known.headers)


async def _respond(completion: Completion[Any]) -> Response:
    news = completion.news()
    first = await anext(news)  # until then, an error can still have its own status
    reply = completion.reply

    async def events() -> AsyncIterator[str]:
        yield first
        try:
            async for each in news:
                yield each
        except ApiError as error:
            yield "".join(reply.ended(error))
        else:
            yield "".join(reply.ended(None))

    if not reply.whole:
        return StreamingResponse(events(), 200, STREAM_HEADERS, "text/event-stream")
    async for _ in news:
        pass
    return _json(reply.whole())


def _taking(body: type[Body]) -> dict[str, Any]:
    """Names a route's body in the OpenAPI document. The route reads it itself, within the server's limits."""
    schema = {"$ref": SCHEMA.format(model=body.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title="parallelvlm", version=__version__, routes=app.routes)
    bodies: Any = [(body, "validation") for body in (ChatRequest, ResponsesRequest, AskRequest)]
    schemas = models_json_schema(bodies, ref_template=SCHEMA)[1]["$defs"]
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas)
    return document


def create_app(decoder: VideoSpecDecoder, options: ServerOptions) -> FastAPI:
    service = Service(decoder, options)
    access = Access(options, service.metrics)
    card = {"id": options.served_model_name, "object": "model", "created": int(time.time()), "owned_by": "parallelvlm"}
    card["max_model_len"] = decoder.context_length

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, HTTPException), _refusal)
    guards = [Depends(access.check_host)]
    app = FastAPI(lifespan=service.running, openapi_url=None, exception_handlers=handlers, dependencies=guards)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(access.client)])
    document = cache(lambda: _document(app))

    @v1.post("/chat/completions", openapi_extra=_taking(ChatRequest))
    async def chat_completions(http: Request, client: Annotated[str | None, Depends(access.client)]) -> Response:
        return await _respond(ChatCompletion(service, http, client))

    @v1.post("/responses", openapi_extra=_taking(ResponsesRequest))
    async def responses(http: Request, client: Annotated[str | None, Depends(access.client)]) -> Response:
        return await _respond(ResponsesCompletion(service, http, client))

    @v1.post("/ask", openapi_extra=_taking(AskRequest))
    async def ask(http: Request, client: Annotated[str | None, Depends(access.client)]) -> Response:
        return await _respond(AskCompletion(service, http, client))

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

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi() -> Response:
        return _json(document())

    app.include_router(v1)
    access.allow_origins(app)
    return app
