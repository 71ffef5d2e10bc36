"""Sends the answer to one order, whole or as server-sent events, as an ASGI response."""

import asyncio
import dataclasses
import json
import secrets
import time
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any

from exlkit.chat.tools import Json
from exlkit.server.choices import Choice, Piece
from exlkit.server.errors import HttpError
from exlkit.server.requests import Order

Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]


class Answer:
    def __init__(self, order: Order, choices: Sequence[Choice], model_name: str) -> None:
        self._order, self._choices = order, choices
        kind = "chat.completion" + ".chunk" * order.streams if order.is_chat else "text_completion"
        self._head = {
            "id": f"{'chatcmpl' if order.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
        }

    async def send(self, receive: Receive, send: Send) -> None:
        """Returns early if the client goes. The body must have been read."""
        work = asyncio.create_task(
            (self._send_events if self._order.streams else self._send_whole)(send)
        )
        gone = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            gone.cancel()

    async def _send_whole(self, send: Send) -> None:
        entries = []
        try:
            for choice in self._choices:
                pieces = [piece async for piece in choice.pieces()]
                whole = Piece(
                    "".join(piece.text for piece in pieces),
                    [call for piece in pieces for call in piece.calls],
                    [one for piece in pieces for one in piece.logprobs],
                    pieces[-1].finish_reason,
                )
                entries.append(choice.as_json(whole))
            status, body = 200, self._head | {"choices": entries} | self._totals()
        except HttpError as error:
            status, body = error.status, error.body()
        await _start(send, status, b"application/json")
        await send({"type": "http.response.body", "body": json.dumps(body).encode()})

    async def _send_events(self, send: Send) -> None:
        async def event(data: Json) -> None:
            body = b"data: %s\n\n" % json.dumps(data).encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async def follow(choice: Choice) -> None:
            async for piece in choice.pieces():
                data = self._head | {"choices": [choice.as_json(piece)]}
                if piece.finish_reason:
                    data["timings"] = dataclasses.asdict(choice.result.metrics)
                await event(data)

        await _start(send, 200, b"text/event-stream")
        try:
            async with asyncio.TaskGroup() as group:
                for choice in self._choices:
                    group.create_task(follow(choice))
            if self._order.reports_usage:
                await event(self._head | {"choices": []} | self._totals())
        except* HttpError as errors:
            first = errors.exceptions[0]
            assert isinstance(first, HttpError)
            await event(first.body())
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _totals(self) -> Json:
        """A prompt counts once, however many choices it has. The timings are the first choice's."""
        metrics = [choice.result.metrics for choice in self._choices]
        each_prompt = metrics[:: self._order.copies]
        prompt = sum(one.prompt_tokens for one in each_prompt)
        generated = sum(one.generated_tokens for one in metrics)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(one.cached_tokens for one in each_prompt)
            },
        }
        return {"usage": usage, "timings": dataclasses.asdict(metrics[0])}


async def _start(send: Send, status: int, content_type: bytes) -> None:
    headers = [(b"content-type", content_type), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
