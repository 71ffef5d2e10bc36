"""Reads a request's body as JSON, within limits."""

import json
from collections.abc import AsyncIterable, Mapping
from typing import Any

from exlkit.server.errors import HttpError
from exlkit.util.errors import RequestError

Json = dict[str, Any]

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
# Parsing holds the GIL for a time that grows with the number of values, more than with the bytes.
MAX_VALUES = 1_100_000


async def read_body(headers: Mapping[str, str], pieces: AsyncIterable[bytes]) -> bytearray:
    """Collect a body, and refuse it as soon as it is known to be too large."""
    too_large = HttpError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in pieces:
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    return data


def parse_body(data: bytearray) -> Json:
    """Return the JSON object in a body, or raise the error to answer with."""
    # Every value follows one of these. Those inside strings count too, which spares a parse.
    if sum(map(data.count, b",[{:")) > MAX_VALUES:
        raise HttpError(413, f"The body has over {MAX_VALUES:,} commas, colons and brackets.")
    too_deep = RequestError(f"The body is nested more than {MAX_NESTING} deep.")
    try:
        body = json.loads(data, parse_int=_parse_int)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body should be a JSON object.")
    if _nesting(body) > MAX_NESTING:
        raise too_deep
    return body


def _parse_int(digits: str) -> int:
    """Long integers take quadratic time. Other threads get a turn at each call of this function."""
    return int(digits)


def _nesting(body: Json) -> int:
    """Return how many objects and lists deep a body goes, counting the body itself."""
    depth = 0
    containers: list[Any] = [body]
    while containers:
        depth += 1
        inner = []
        for container in containers:
            values = container.values() if isinstance(container, dict) else container
            inner += [value for value in values if isinstance(value, (dict, list))]
        containers = inner
    return depth
