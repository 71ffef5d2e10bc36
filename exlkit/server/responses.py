"""Sends the response to a completion request, whole or as server-sent events, through ASGI."""

import asyncio
import dataclasses
import json
import logging
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

from starlette.concurrency import iterate_in_threadpool
from starlette.types import Send

from exlkit.server.body import Json
from exlkit.server.choices import Choice, Delta
from exlkit.server.errors import as_http_error
from exlkit.server.requests import CompletionRequest
from exlkit.util.errors import ExlkitError

# Proxies and clients give up on a connection that is silent, as it is during a long prompt.
KEEP_ALIVE_SECONDS = 5.0
# An event with more tokens than this, such as a scored prompt, is written in pieces.
_MOST_LOGPROBS_INLINE = 16
_LAST_EVENT = b"data: [DONE]\n\n"

# The functions in a body are called, and stand for what they return.
_ENCODER = json.JSONEncoder(default=lambda function: function())
# How many of the encoder's fragments, each a key, a value or a bracket, are sent together.
_FRAGMENTS_A_PIECE = 10_000

# Bytes to send: all at once, or in pieces that are still to be made.
_Payload = bytes | Iterator[bytes]

_log = logging.getLogger(__name__)


class CompletionResponse:
    """`on_generated` is called when every choice has ended, however little the client has read."""

    def __init__(
        self,
        request: CompletionRequest,
        choices: Sequence[Choice],
        model_name: str,
        on_generated: Callable[[], None],
    ) -> None:
        self._on_generated = on_generated
        self._request = request
        self._choices = choices
        if request.is_chat:
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            id_prefix = "cmpl"
            object_type = "text_completion"
        # The fields with which the body, or each event, begins.
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": object_type,
            "created": int(time.time()),
            "model": model_name,
        }

    async def send(self, send: Send, disconnect: asyncio.Task[None]) -> None:
        """Send it all, or return early if `disconnect` ends, as it does when the client goes."""
        send_all = self._send_events if self._request.stream else self._send_whole
        sending = asyncio.create_task(send_all(send))
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()

    async def _send_whole(self, send: Send) -> None:
        collected: list[list[Delta]] = [[] for _ in self._choices]

        async def collect(choice: Choice) -> None:
            async for delta in choice.deltas():
                collected[choice.index].append(delta)

        def entry(choice: Choice) -> Json:
            return choice.as_json(Delta.join(collected[choice.index]))

        await self._follow_choices(collect)
        entries = [partial(entry, choice) for choice in self._choices]
        await _send_headers(send, b"application/json")
        await _send_part(send, _json_pieces(self._head | {"choices": entries} | self._totals()))
        await send({"type": "http.response.body"})

    async def _send_events(self, send: Send) -> None:
        await _send_headers(send, b"text/event-stream")
        # Events wait here for the client, so that one that reads slowly delays nothing else.
        events: asyncio.Queue[_Payload] = asyncio.Queue()
        producer = asyncio.create_task(self._produce_events(events.put_nowait))
        try:
            while (event := await _next_event(events)) != _LAST_EVENT:
                await _send_part(send, event)
            await send({"type": "http.response.body", "body": _LAST_EVENT})
        finally:
            producer.cancel()

    async def _produce_events(self, put: Callable[[_Payload], None]) -> None:
        async def forward(choice: Choice) -> None:
            async for delta in choice.deltas():
                data = self._head | {"choices": [choice.as_json(delta)]}
                if delta.finish_reason:
                    data["timings"] = dataclasses.asdict(choice.result.metrics)
                if len(delta.logprobs) > _MOST_LOGPROBS_INLINE:
                    put(chain([b"data: "], _json_pieces(data), [b"\n\n"]))
                else:
                    put(_event(data))

        try:
            await self._follow_choices(forward)
            if self._request.include_usage:
                put(_event(self._head | {"choices": []} | self._totals()))
        except Exception as error:
            if not isinstance(error, ExlkitError):
                _log.exception("A stream failed")
            put(_event(as_http_error(error).body()))
        put(_LAST_EVENT)

    async def _follow_choices(self, follow: Callable[[Choice], Coroutine[Any, Any, None]]) -> None:
        """Follow all the choices at once. The first error ends them all, and is raised."""
        try:
            async with asyncio.TaskGroup() as group:
                for choice in self._choices:
                    group.create_task(follow(choice))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._on_generated()

    def _totals(self) -> Json:
        """Return `usage`, in which each prompt counts once, and the first choice's `timings`."""
        all_metrics = [choice.result.metrics for choice in self._choices]
        prompt_metrics = all_metrics[:: self._request.n]
        prompt_tokens = sum(metrics.prompt_tokens for metrics in prompt_metrics)
        cached_tokens = sum(metrics.cached_tokens for metrics in prompt_metrics)
        completion_tokens = sum(metrics.generated_tokens for metrics in all_metrics)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        return {"usage": usage, "timings": dataclasses.asdict(all_metrics[0])}


def _event(data: Json) -> bytes:
    return f"data: {_ENCODER.encode(data)}\n\n".encode()


def _json_pieces(body: Json) -> Iterator[bytes]:
    """Write a body piece by piece. With logprobs it can be too large to hold the GIL for."""
    fragments = _ENCODER.iterencode(body)
    while piece := "".join(islice(fragments, _FRAGMENTS_A_PIECE)):
        yield piece.encode()


async def _send_part(send: Send, payload: _Payload) -> None:
    if isinstance(payload, bytes):
        await send({"type": "http.response.body", "body": payload, "more_body": True})
    else:
        async for piece in iterate_in_threadpool(payload):
            await _send_part(send, piece)


async def _next_event(events: asyncio.Queue[_Payload]) -> _Payload:
    """Return the next event, or a comment if none comes for a while."""
    try:
        async with asyncio.timeout(KEEP_ALIVE_SECONDS):
            return await events.get()
    except TimeoutError:
        return b": keep-alive\n\n"


async def _send_headers(send: Send, content_type: bytes) -> None:
    headers = [(b"content-type", content_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
