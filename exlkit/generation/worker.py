"""Runs an engine on a thread of its own, for any number of callers."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from queue import SimpleQueue

from exlkit.backends.protocol import Backend
from exlkit.generation.engine import Engine
from exlkit.generation.jobs import Job
from exlkit.generation.status import Status
from exlkit.util.errors import ExlkitError

# No step of any model that is worth serving takes this long.
STUCK_SECONDS = 300

_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, engine: Engine, draft_backend: Backend | None = None) -> None:
        self.engine = engine
        self._backends = [engine.backend, *filter(None, [draft_backend])]
        self._inbox: SimpleQueue[Sequence[Job] | None] = SimpleQueue()  # None asks it to stop
        self._lock = threading.RLock()
        self._closed = False
        self._arriving = 0  # jobs in the inbox
        self._step_began: float | None = None
        self._failure: str | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="exlkit engine", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job]) -> None:
        if os.getpid() != self._process:
            raise ExlkitError(
                "This model was loaded before a fork, and its threads stayed behind. "
                "Load it in the process that uses it."
            )
        with self._lock:
            if self._closed:
                raise ExlkitError("This model is closed. Load it again.")
            self._arriving += len(jobs)
            self._inbox.put(jobs)

    def status(self) -> Status:
        backend = self.engine.backend
        scheduler = self.engine.scheduler
        return Status(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + self._arriving,
            pages=backend.limits.pages,
            free_pages=scheduler.pool.available,
            page_size=backend.limits.page_size,
            cache_bytes=backend.cache_bytes,
            weight_bytes=backend.weight_bytes,
            problem=self.problem(),
        )

    def problem(self) -> str | None:
        """Why requests may not be served just now. A failure stands until a step succeeds."""
        began = self._step_began
        if self._closed or not self._thread.is_alive():
            return "The engine has stopped."
        if began is not None and time.monotonic() - began > STUCK_SECONDS:
            return f"The engine has been in one step for over {STUCK_SECONDS} seconds."
        return self._failure

    def close(self) -> None:
        """Cancels what is running, and returns when the backends have been released."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._inbox.put(None)
        # The garbage collector may call this from any thread, that one included.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._take_jobs():
                self._step()
            self.engine.end_all(None)
        finally:
            for backend in self._backends:
                backend.close()

    def _take_jobs(self) -> bool:
        while self.engine.is_idle or not self._inbox.empty():
            if (jobs := self._inbox.get()) is None:
                return False
            for job in jobs:
                self.engine.submit(job)
            with self._lock:
                self._arriving -= len(jobs)
        return True

    def _step(self) -> None:
        self._step_began = time.monotonic()
        try:
            self.engine.step()
            self._failure = None
        except Exception as error:
            failure = error
            if not isinstance(error, ExlkitError):
                _log.debug("The backend failed", exc_info=True)
                failure = ExlkitError(f"The backend failed: {type(error).__name__}: {error}")
                failure.__cause__ = error
            self._failure = str(failure)
            self.engine.end_all(failure)
        self._step_began = None
