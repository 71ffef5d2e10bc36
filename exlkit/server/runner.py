"""Runs the routes under uvicorn, and stops cleanly."""

import socket
from types import FrameType

import uvicorn

from exlkit.server.access import AccessPolicy
from exlkit.server.app import create_app
from exlkit.server.service import Service

# How long shutdown waits for clients that have stopped reading. The others are told at once.
_GRACE_SECONDS = 3


def serve(service: Service, policy: AccessPolicy, listener: socket.socket) -> None:
    """Serve on a listening socket until SIGTERM or Ctrl-C."""
    config = uvicorn.Config(
        create_app(service, policy),
        log_level="warning",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    _Server(config, service).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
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
