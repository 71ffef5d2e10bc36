"""Runs an engine on a thread of its own, for any number of callers."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from exlkit.generation.engine import Engine
from exlkit.generation.jobs import Job
from exlkit.generation.logits_jobs import LogitsJob
from exlkit.generation.status import Status
from exlkit.util.errors import BackendError, ExlkitError, RequestError

# No step of any model that is worth serving takes this long.
STUCK_SECONDS = 300
# How often an idle engine tries its backend again after a failure.
PROBE_SECONDS = 0.25

_FORKED = (
    "This model was loaded before a fork, and its threads stayed behind. "
    "Load it in the process that uses it."
)

_log = logging.getLogger(__name__)


class Worker:
    """The thread that steps an engine, and the only way for other threads to reach it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._inbox: SimpleQueue[Sequence[Job] | None] = SimpleQueue()  # None asks it to stop
        self._lock = threading.RLock()
        self._is_closed = False
        self._jobs_in_inbox = 0
        self._step_began: float | None = None
        self._failure: str | None = None  # of the last forward pass
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="exlkit engine", daemon=True)
        self._thread.start()

    @property
    def is_forked(self) -> bool:
        """Whether this is a child process, in which the engine's thread does not exist."""
        return os.getpid() != self._process_id

    def check_can_wait(self) -> None:
        """Raise if the calling thread would wait for the engine for ever."""
        if self.is_forked:
            raise BackendError(_FORKED)
        if threading.current_thread() is self._thread:
            raise RequestError(
                "A logits_processor runs on its model's engine thread, so it cannot wait for that "
                "model. Write a loop over Model.logits instead."
            )

    def check_open(self) -> None:
        """Raise unless jobs can be submitted from the calling thread."""
        self.check_can_wait()
        if self._is_closed:
            raise BackendError("This model is closed. Load it again.")

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queue jobs, which reach the engine together."""
        self.check_can_wait()  # before the lock, which a fork may have left held
        with self._lock:
            self.check_open()
            self._jobs_in_inbox += len(jobs)
            self._inbox.put(jobs)

    def wake(self) -> None:
        """Have an idle engine look at its paused jobs again. This is safe in a finaliser."""
        self._inbox.put(())

    def status(self) -> Status:
        backend = self.engine.backend
        scheduler = self.engine.scheduler
        return Status(
            running=len(scheduler.running),
            waiting=self._jobs_in_inbox + len(scheduler.waiting) + len(self.engine.paused),
            pages=backend.limits.pages,
            free_pages=scheduler.pool.available,
            page_size=backend.limits.page_size,
            cache_bytes=backend.cache_bytes,
            weight_bytes=backend.weight_bytes,
            problem=self.problem(),
        )

    def problem(self) -> str | None:
        """Return why requests may not be served just now, or None."""
        if self.is_forked:
            return _FORKED
        if self._is_closed or not self._thread.is_alive():
            return "The engine has stopped."
        began = self._step_began
        if began is not None and time.monotonic() - began > STUCK_SECONDS:
            return f"The engine has been in one step for over {STUCK_SECONDS} seconds."
        return self._failure

    def close(self) -> None:
        """Cancel every job, and return when the backends have been released."""
        if self.is_forked:
            return
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._inbox.put(None)
        # The garbage collector may call this from any thread, the engine's included.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._take_jobs():
                self._step()
            self.engine.cancel_all()
        finally:
            self.engine.close()

    def _take_jobs(self) -> bool:
        """Empty the inbox into the engine, waiting while that is idle. Return False to stop."""
        while self.engine.is_idle or not self._inbox.empty():
            try:
                jobs = self._inbox.get(timeout=None if self._failure is None else PROBE_SECONDS)
            except Empty:
                # A load balancer sends nothing to an unhealthy server, so no request would ever
                # show that the backend has recovered. One token of our own does.
                self.engine.submit(LogitsJob([0], 1, self.engine.backend.limits.vocab_size))
                continue
            if jobs is None:
                return False
            for job in jobs:
                self.engine.submit(job)
            with self._lock:
                self._jobs_in_inbox -= len(jobs)
        return True

    def _step(self) -> None:
        self._step_began = time.monotonic()
        try:
            if self.engine.step():
                self._failure = None
        except Exception as error:
            failure = _as_backend_error(error)
            self._failure = str(failure)
            self.engine.fail_step(failure)
        self._step_began = None


def _as_backend_error(error: Exception) -> BackendError:
    if isinstance(error, BackendError):
        return error
    if isinstance(error, ExlkitError):
        failure = BackendError(str(error))
    else:
        _log.debug("The backend failed", exc_info=error)
        failure = BackendError(f"The backend failed: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
