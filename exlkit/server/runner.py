"""Runs the routes under uvicorn, and stops cleanly."""

import asyncio
from types import FrameType

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from exlkit.server.access import AccessPolicy
from exlkit.server.app import create_app
from exlkit.server.service import Service

# A client that has read nothing for this long is disconnected, to free what waits for it.
STALLED_SECONDS = 60.0
# How long shutdown waits for clients that have stopped reading. The others are told at once.
_GRACE_SECONDS = 3


class Server(uvicorn.Server):
    """`run([listener])` serves on a listening socket until SIGTERM or Ctrl-C."""

    def __init__(self, service: Service, policy: AccessPolicy) -> None:
        config = uvicorn.Config(
            create_app(service, policy),
            http=_Connection,
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """End open requests at the first signal, and stop waiting for clients at the second.

        uvicorn's own handler would wait for every reply to end, and then die of the signal.
        """
        if self.should_exit:
            self.force_exit = True
        self.should_exit = True
        self._service.stop()


class _Connection(H11Protocol):
    """uvicorn's HTTP connection, which would itself wait for ever for a client to read."""

    _stall_timer: asyncio.TimerHandle | None = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_watching()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_watching()

    def _watch(self, unsent_bytes: int) -> None:
        self._stall_timer = self.loop.call_later(STALLED_SECONDS, self._check, unsent_bytes)

    def _check(self, unsent_before: int) -> None:
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes < unsent_before:
            self._watch(unsent_bytes)
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
