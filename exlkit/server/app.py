"""The routes."""

import asyncio
import json
import time
from collections.abc import Mapping
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from exlkit.chat.tools import Style
from exlkit.generation.options import CONSTRAINTS
from exlkit.generation.stream import Stream
from exlkit.internals import requests_of, worker_of
from exlkit.model import Model
from exlkit.server.access import Policy, read_json
from exlkit.server.choices import Choice
from exlkit.server.errors import HttpError
from exlkit.server.requests import Order, parse_chat, parse_completion
from exlkit.server.responses import Answer
from exlkit.util.errors import ExlkitError


class Service:
    """`defaults` are options for requests that do not give their own."""

    def __init__(
        self, model: Model, name: str, policy: Policy, defaults: Mapping[str, Any]
    ) -> None:
        self.model, self.name, self.policy = model, name, policy
        self.style = Style.of(requests_of(model).chat)
        self._defaults = defaults
        self._streams: set[Stream] = set()
        self.sequences = 0  # of the requests that are being answered
        self.is_stopping = False

    def stop(self) -> None:
        self.is_stopping = True
        for stream in list(self._streams):
            stream.cancel()

    async def answer(self, order: Order, receive: Receive, send: Send) -> None:
        count, limit = len(order.prompts) * order.copies, self.policy.max_queue
        if count > limit:
            raise HttpError(400, f"The request asks for {count} choices, and the limit is {limit}.")
        if self.sequences + count > limit:
            raise HttpError(429, f"The queue is full, at {limit} sequences. Try again shortly.")
        self.sequences += count
        choices: list[Choice] = []
        try:
            # Encoding a long prompt or compiling a grammar must not hold up other streams.
            await asyncio.to_thread(self._start, order, choices)
            self._streams.update(choice.stream for choice in choices)
            if self.is_stopping:
                raise HttpError(503, "The server is shutting down.")
            await Answer(order, choices, self.name).send(receive, send)
        finally:
            self.sequences -= count
            for choice in choices:
                choice.stream.cancel()
                self._streams.discard(choice.stream)

    def _start(self, order: Order, choices: list[Choice]) -> None:
        requests = requests_of(self.model)
        replaced = CONSTRAINTS if order.options.keys() & set(CONSTRAINTS) else ()
        options = {k: v for k, v in self._defaults.items() if k not in replaced} | order.options
        seed = requests.options(options).seed
        for prompt in order.prompts:
            echo = prompt if order.echoes else ""
            echo = echo if isinstance(echo, str) else self.model.tokenizer.decode(echo)
            for copy in range(order.copies):
                own_seed = (seed + copy) % 2**64 if seed is not None and copy else seed
                stream = self.model.stream(prompt, **options | {"seed": own_seed})
                choices.append(
                    Choice(len(choices), stream, order, self.style, requests.table, echo)
                )


class _Deferred(Response):
    """Runs inside the response, which is the only place that can see the client leave."""

    def __init__(self, service: Service, order: Order) -> None:
        super().__init__()
        self._service, self._order = service, order

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.answer(self._order, receive, send)


def create_app(service: Service) -> FastAPI:
    policy, started = service.policy, int(time.time())

    async def guard(request: Request) -> None:
        # The router goes by this path. That of `request.url` can be forged with a Host header.
        policy.check(request.headers, needs_key=request.scope["path"] != "/health")

    app = FastAPI(openapi_url=None, dependencies=[Depends(guard)])
    if policy.origins:
        everything = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=policy.origins, **everything)  # type: ignore[arg-type]
    for kind in (ExlkitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    described = {"id": service.name, "object": "model", "created": started, "owned_by": "exlkit"}
    described["max_model_len"] = service.model.info.context

    @app.get("/health")
    async def health() -> Response:
        worker = worker_of(service.model)
        problem = "The server is shutting down." if service.is_stopping else worker.problem()
        scheduler = worker.engine.scheduler
        body = {
            "status": problem or "ok",
            "open_sequences": service.sequences,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "free_pages": scheduler.pool.available,
            "pages": worker.engine.backend.limits.pages,
        }
        return _json(503 if problem else 200, body)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json(200, {"object": "list", "data": [described]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            raise HttpError(404, f"The only model here is {service.name}.", "model_not_found")
        return _json(200, described)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_json(request.headers, request.stream())
        return _Deferred(service, parse_completion(body))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_json(request.headers, request.stream())
        return _Deferred(service, parse_chat(body, service.style))

    return app


def _json(status: int, body: Mapping[str, Any]) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ExlkitError):
        found = HttpError.of_request(error)
    elif isinstance(error, HTTPException):
        found = HttpError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, ClientDisconnect):
        found = HttpError(400, "The body was cut short.")
    else:
        found = HttpError(500, "The server failed. Its log has the cause.")
    return _json(found.status, found.body())
