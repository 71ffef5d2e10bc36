"""Sends the response to a completion request, whole or as server-sent events, through ASGI."""

import asyncio
import dataclasses
import json
import secrets
import time
from collections.abc import Sequence

from starlette.types import Receive, Send

from exlkit.server.body import Json
from exlkit.server.choices import Choice, Delta
from exlkit.server.errors import as_http_error
from exlkit.server.requests import CompletionRequest
from exlkit.util.errors import ExlkitError


class CompletionResponse:
    def __init__(
        self, request: CompletionRequest, choices: Sequence[Choice], model_name: str
    ) -> None:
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

    async def send(self, receive: Receive, send: Send) -> None:
        """Send it all, or return early if the client disconnects. The body must have been read."""
        send_all = self._send_events if self._request.stream else self._send_whole
        sending = asyncio.create_task(send_all(send))
        disconnect = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            disconnect.cancel()

    async def _send_whole(self, send: Send) -> None:
        entries = []
        for choice in self._choices:
            deltas = [delta async for delta in choice.deltas()]
            entries.append(choice.as_json(Delta.join(deltas)))
        body = self._head | {"choices": entries} | self._totals()
        await _send_headers(send, b"application/json")
        await send({"type": "http.response.body", "body": json.dumps(body).encode()})

    async def _send_events(self, send: Send) -> None:
        async def send_event(data: Json) -> None:
            body = b"data: %s\n\n" % json.dumps(data).encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def follow(choice: Choice) -> None:
            async for delta in choice.deltas():
                data = self._head | {"choices": [choice.as_json(delta)]}
                if delta.finish_reason:
                    data["timings"] = dataclasses.asdict(choice.result.metrics)
                await send_event(data)

        await _send_headers(send, b"text/event-stream")
        try:
            async with asyncio.TaskGroup() as group:
                for choice in self._choices:
                    group.create_task(follow(choice))
            if self._request.include_usage:
                await send_event(self._head | {"choices": []} | self._totals())
        except* ExlkitError as errors:
            await send_event(as_http_error(errors.exceptions[0]).body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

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


async def _send_headers(send: Send, content_type: bytes) -> None:
    headers = [(b"content-type", content_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
