"""Runs the routes under uvicorn, and stops cleanly."""

import socket
from types import FrameType

import uvicorn

from exlkit.server.app import Service, create_app

# For clients that have stopped reading. The others are told at once.
_GRACE_SECONDS = 3


def serve(service: Service, listener: socket.socket) -> None:
    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            """uvicorn's own would wait for every reply to end, and then die of the signal."""
            self.force_exit, self.should_exit = self.should_exit, True
            service.stop()

    config = uvicorn.Config(
        create_app(service),
        log_level="warning",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    Server(config).run([listener])
