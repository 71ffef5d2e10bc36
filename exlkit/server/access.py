"""Decides from a request's headers whether it may be served."""

import hmac
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from exlkit.server.errors import HttpError


@dataclass(frozen=True, slots=True, kw_only=True)
class AccessPolicy:
    is_loopback: bool = True  # whether the server listens on a loopback address
    api_key: str | None = None
    origins: Sequence[str] = ()  # of the web pages that may call it

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        """Raise HttpError unless a request with these headers may be served."""
        self._check_host(headers)
        self._check_origin(headers)
        if needs_key and self.api_key is not None and not self._has_key(headers):
            message = "Send the API key as: Authorization: Bearer KEY"
            raise HttpError(401, message, "invalid_api_key")

    def _check_host(self, headers: Mapping[str, str]) -> None:
        # A web page can point a name of its own at 127.0.0.1, but cannot hide that name.
        if self.is_loopback and not is_loopback(host_name(headers.get("host", ""))):
            raise HttpError(403, "The Host header must be localhost or a loopback address.")

    def _check_origin(self, headers: Mapping[str, str]) -> None:
        # A browser asks first before it sends JSON across origins, but not for other types.
        is_json = headers.get("content-type", "").lower().startswith("application/json")
        if is_json or "content-length" not in headers or "origin" not in headers:
            return
        if headers["origin"] not in self.origins and "*" not in self.origins:
            raise HttpError(403, "This origin is not allowed. Name it with --cors-origin.")

    def _has_key(self, headers: Mapping[str, str]) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self.api_key is None or scheme.lower() != "bearer":
            return False
        # Headers are decoded as Latin-1, so this gives back the bytes that the client sent.
        return hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())


def is_loopback(host: str) -> bool:
    """Return whether a name or an address can only mean this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def host_name(header: str) -> str:
    """Return the lower-case name in a Host header, or an empty string if it is malformed."""
    if "@" in header:
        return ""
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
