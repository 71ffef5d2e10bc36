"""The loop: plan a pass, run it, and hand each job its logits."""

import time

from exlkit.backends.protocol import Backend
from exlkit.generation.jobs import Job
from exlkit.generation.scheduler import Scheduler

# Cancelling and other streams wait for a step, so prompts are cut into chunks of about this long.
STEP_SECONDS = 0.25
# Fewer tokens than this cost more each, on any backend.
CHUNK_UNIT = 32


class Engine:
    """Synchronous, and for one thread."""

    def __init__(self, backend: Backend, reuse_prefix: bool = True) -> None:
        self.backend = backend
        self.scheduler = Scheduler(backend.limits, backend.copy, reuse_prefix)
        self._prompt_budget = CHUNK_UNIT

    @property
    def jobs(self) -> list[Job]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self.scheduler.waiting)

    def submit(self, job: Job) -> None:
        self.scheduler.waiting.append(job)

    def step(self) -> None:
        """A job's own error ends that job. A backend's error is raised."""
        for job in self.jobs:
            if job.cancelled:
                self._end(job)
        planned = self.scheduler.plan(self._prompt_budget)
        if not planned:
            return
        spans = [span for _, span in planned]
        began = time.perf_counter()
        logits = self.backend.forward(spans)
        ended = time.perf_counter()
        self._fit_budget(sum(len(span.tokens) for span in spans), ended - began)

        row = 0
        for job, span in planned:
            rows, row = logits[row : row + span.logits], row + span.logits
            try:
                is_complete = job.advance(span, rows, began, ended)
            except Exception as error:
                self._end(job, error)
            else:
                self.scheduler.commit(job, span.start + len(span.tokens))
                if is_complete:
                    self._end(job)

    def end_all(self, error: Exception | None) -> None:
        for job in self.jobs:
            self._end(job, error)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self.scheduler.remove(job)
        job.end(error)

    def _fit_budget(self, tokens: int, seconds: float) -> None:
        if tokens >= CHUNK_UNIT:
            affordable = min(tokens * STEP_SECONDS / max(seconds, 1e-9), 1 << 20)
            self._prompt_budget = max(1, int(affordable) // CHUNK_UNIT) * CHUNK_UNIT
