"""Reads a request's body as JSON, within limits."""

import json
from collections.abc import AsyncIterable, Mapping
from typing import Any

from exlkit.server.errors import HttpError
from exlkit.util.errors import RequestError

Json = dict[str, Any]

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
# Parsing holds the GIL, for a time that depends on the values more than on the bytes. Each value
# follows a comma, a bracket or a colon. Lists, objects and keys cost the most.
MAX_COMMAS = 1_100_000
MAX_BRACKETS_AND_COLONS = 300_000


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
    """Return the JSON object in a body, or raise RequestError."""
    # Those inside strings count too, since telling them apart would itself take a parse.
    if data.count(b",") > MAX_COMMAS or sum(map(data.count, b"[{:")) > MAX_BRACKETS_AND_COLONS:
        raise RequestError(
            f"The body holds too many values. It may have {MAX_COMMAS:,} commas, and "
            f"{MAX_BRACKETS_AND_COLONS:,} colons and opening brackets.",
        )
    too_deep = RequestError(f"The body is nested more than {MAX_NESTING} deep.")
    try:
        body = json.loads(data, parse_int=_parse_int, parse_float=_parse_float)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body should be a JSON object.")
    if _nesting(body) > MAX_NESTING:
        raise too_deep
    return body


# Numbers are the slowest values to parse. Given these functions, the parser calls Python for each,
# and so other threads get their turns.
def _parse_int(digits: str) -> int:
    return int(digits)


def _parse_float(digits: str) -> float:
    return float(digits)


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
