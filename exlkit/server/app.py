"""The routes."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from exlkit.server import metrics
from exlkit.server.access import AccessPolicy
from exlkit.server.body import Json, parse_body, read_body
from exlkit.server.errors import HttpError, as_http_error, shutting_down
from exlkit.server.requests import (
    ALL_CHAT_FIELDS,
    ALL_COMPLETION_FIELDS,
    CompletionRequest,
    parse_chat,
    parse_completion,
)
from exlkit.server.service import Service
from exlkit.server.tokenization import detokenize, tokenize, tokenizer_info
from exlkit.util.errors import ExlkitError


def create_app(service: Service, policy: AccessPolicy) -> FastAPI:
    """Return the ASGI application that offers a service to those whom the policy lets in."""

    async def check_access(request: Request) -> None:
        # The router goes by this path. That of `request.url` can be forged with a Host header.
        policy.check(request.headers, needs_key=request.scope["path"] != "/health")

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_access)])
    if policy.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=policy.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
        )
    for error_class in (ExlkitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_class, _error_response)
    _add_model_routes(app, service)
    _add_completion_routes(app, service)
    _add_tokenizer_routes(app, service)
    _add_status_routes(app, service)
    return app


def _add_model_routes(app: FastAPI, service: Service) -> None:
    base_card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "exlkit",
        "max_model_len": service.model.info.context,
    }
    cards = {service.name: base_card}
    for adapter in service.model.info.adapters:
        cards[adapter] = base_card | {"id": adapter, "parent": service.name}

    @app.get("/v1/models")
    async def list_models() -> Response:
        return _json_response({"object": "list", "data": list(cards.values())})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        if name not in cards:
            raise service.unknown_model(name)
        return _json_response(cards[name])


def _add_completion_routes(app: FastAPI, service: Service) -> None:
    def respond_to_completion(body: Json) -> Response:
        fields = service.field_filter.apply(body, ALL_COMPLETION_FIELDS)
        return _DeferredResponse(service, parse_completion(fields))

    def respond_to_chat(body: Json) -> Response:
        fields = service.field_filter.apply(body, ALL_CHAT_FIELDS)
        return _DeferredResponse(service, parse_chat(fields, service.system))

    _add_post_route(app, "/v1/completions", respond_to_completion)
    _add_post_route(app, "/v1/chat/completions", respond_to_chat)


def _add_tokenizer_routes(app: FastAPI, service: Service) -> None:
    _add_post_route(app, "/tokenize", lambda body: _json_response(tokenize(service, body)))
    _add_post_route(app, "/detokenize", lambda body: _json_response(detokenize(service, body)))

    @app.get("/tokenizer_info")
    async def describe_tokenizer() -> Response:
        return _json_response(tokenizer_info(service))


def _add_status_routes(app: FastAPI, service: Service) -> None:
    @app.get("/health")
    async def health() -> Response:
        status = service.model.status
        problem = str(shutting_down()) if service.is_stopping else status.problem
        body = {
            "status": problem or "ok",
            "open_sequences": service.open_sequences,
            "running": status.running,
            "waiting": status.waiting,
            "free_pages": status.free_pages,
            "pages": status.pages,
        }
        return _json_response(body, 503 if problem else 200)

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        text = service.metrics.render(service.model.status)
        return Response(text, media_type=metrics.CONTENT_TYPE)


def _add_post_route(app: FastAPI, path: str, respond: Callable[[Json], Response]) -> None:
    """Add a route that takes JSON. It is parsed and answered on a thread, while streams go on."""

    @app.post(path)
    async def handle(request: Request) -> Response:
        data = await read_body(request.headers, request.stream())
        return await run_in_threadpool(lambda: respond(parse_body(data)))


class _DeferredResponse(Response):
    """Generates while it is being sent, since only a response can see the client disconnect."""

    def __init__(self, service: Service, request: CompletionRequest) -> None:
        super().__init__()
        self._service = service
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.complete(self._request, receive, send)


def _json_response(body: Mapping[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        route = f"{request.method} {request.scope['path']}"
        http_error = HttpError(error.status_code, f"{error.detail}: {route}")
    elif isinstance(error, ClientDisconnect):
        http_error = HttpError(400, "The body was cut short.")
    else:
        http_error = as_http_error(error)
    return _json_response(http_error.body(), http_error.status)
