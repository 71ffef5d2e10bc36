"""Sends the response to a completion request, whole or as server-sent events, through ASGI."""

import asyncio
import dataclasses
import json
import logging
import secrets
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.types import Send

from exlkit.server.body import Json
from exlkit.server.choices import Choice, Delta
from exlkit.server.errors import as_http_error
from exlkit.server.requests import CompletionRequest
from exlkit.util.errors import ExlkitError

# Proxies and clients give up on a connection that is silent, as it is during a long prompt.
KEEP_ALIVE_SECONDS = 5.0
# An event with more tokens than this, such as a scored prompt, is written on a thread.
_MOST_LOGPROBS_INLINE = 16
_LAST_EVENT = b"data: [DONE]\n\n"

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

        def write_body() -> bytes:
            entries = [
                choice.as_json(Delta.join(collected[choice.index])) for choice in self._choices
            ]
            return _encode(self._head | {"choices": entries} | self._totals())

        await self._follow_choices(collect)
        body = await run_in_threadpool(write_body)  # with logprobs it can be very large
        await _send_headers(send, b"application/json")
        await send({"type": "http.response.body", "body": body})

    async def _send_events(self, send: Send) -> None:
        await _send_headers(send, b"text/event-stream")
        # Events wait here for the client, so that one that reads slowly delays nothing else.
        events: asyncio.Queue[bytes] = asyncio.Queue()
        producer = asyncio.create_task(self._produce_events(events.put_nowait))
        try:
            while (event := await _next_event(events)) != _LAST_EVENT:
                await send({"type": "http.response.body", "body": event, "more_body": True})
            await send({"type": "http.response.body", "body": event})
        finally:
            producer.cancel()

    async def _produce_events(self, put: Callable[[bytes], None]) -> None:
        async def forward(choice: Choice) -> None:
            async for delta in choice.deltas():
                data = self._head | {"choices": [choice.as_json(delta)]}
                if delta.finish_reason:
                    data["timings"] = dataclasses.asdict(choice.result.metrics)
                if len(delta.logprobs) > _MOST_LOGPROBS_INLINE:
                    put(await run_in_threadpool(_event, data))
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


def _encode(body: Json) -> bytes:
    """Return a body as JSON. The functions in it are called, and stand for what they return."""
    return json.dumps(body, default=lambda function: function()).encode()


def _event(data: Json) -> bytes:
    return b"data: %s\n\n" % _encode(data)


async def _next_event(events: asyncio.Queue[bytes]) -> bytes:
    """Return the next event, or a comment if none comes for a while."""
    try:
        async with asyncio.timeout(KEEP_ALIVE_SECONDS):
            return await events.get()
    except TimeoutError:
        return b": keep-alive\n\n"


async def _send_headers(send: Send, content_type: bytes) -> None:
    headers = [(b"content-type", content_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
