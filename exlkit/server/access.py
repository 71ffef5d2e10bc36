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
    hosts: Sequence[str] = ()  # the names that a Host header may have, beside loopback ones
    origins: Sequence[str] = ()  # of the web pages that may call it

    def check(self, headers: Mapping[str, str], needs_key: bool) -> None:
        """Raise HttpError unless a request with these headers may be served."""
        has_key = self._has_key(headers)
        if not has_key:
            self._check_host(headers)
        self._check_origin(headers)
        if needs_key and self.api_key is not None and not has_key:
            message = "Send the API key as: Authorization: Bearer KEY"
            raise HttpError(401, message, "invalid_api_key")

    def _check_host(self, headers: Mapping[str, str]) -> None:
        """Keep out a web page that points a name of its own at this machine.

        It can neither hide that name nor know the API key.
        """
        if "*" in self.hosts or not (self.is_loopback or self.hosts):
            return
        name = host_name(headers.get("host", ""))
        if not is_loopback(name) and name not in self.hosts:
            raise HttpError(
                403,
                "The Host header must be localhost, a loopback address, or a name that the server "
                "was given with --allowed-host.",
            )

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
    try:
        parts = urlsplit(f"//{header}")
    except ValueError:
        return ""
    if parts.netloc != header or "@" in header:
        return ""
    return parts.hostname or ""
