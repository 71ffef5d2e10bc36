"""Who may ask, and how much."""

import hmac
import ipaddress
import json
from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from exlkit.server.errors import HttpError

MAX_BODY_BYTES = 32 << 20
MAX_NESTING = 64
MAX_CHOICES = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    is_loopback: bool = True
    api_key: str | None = None
    origins: Sequence[str] = ()
    max_queue: int = 128  # sequences, running or waiting

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        # A web page can point a name of its own at 127.0.0.1, but cannot hide that name.
        if self.is_loopback and not is_loopback(_host_name(headers.get("host", ""))):
            raise HttpError(403, "The Host header must be localhost or a loopback address.")
        # A browser asks first before it sends JSON across origins, but not for other types.
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        is_named = headers.get("origin") in (None, *self.origins) or "*" in self.origins
        if "content-length" in headers and not is_json and not is_named:
            raise HttpError(403, "This origin is not allowed. Name it with --cors-origin.")
        if needs_key and self.api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise HttpError(
                    401, "Send the API key as: Authorization: Bearer KEY", "invalid_api_key"
                )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _host_name(header: str) -> str:
    try:
        return "" if "@" in header else urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


async def read_json(headers: Mapping[str, str], pieces: AsyncIterable[bytes]) -> dict[str, Any]:
    too_large = HttpError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    async for piece in pieces:
        data += piece
        if len(data) > MAX_BODY_BYTES:
            raise too_large
    too_deep = HttpError(400, f"The body is nested more than {MAX_NESTING} deep.")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise HttpError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise HttpError(400, "The body should be a JSON object.")
    level: list[Any] = [body]
    for _ in range(MAX_NESTING):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return body
