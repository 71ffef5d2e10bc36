"""The loop: plan a pass, run it, and hand each job its logits."""

import time

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Backend, Span
from exlkit.generation.drafts import DraftProposer
from exlkit.generation.jobs import Job, PassTime
from exlkit.generation.sampler import sample_rows
from exlkit.generation.scheduler import Scheduler

# Cancelling and other streams wait for a step, so prompts are cut into chunks of about this long.
STEP_SECONDS = 0.25
# Chunks are multiples of this. Fewer tokens cost more each, on any backend.
CHUNK_UNIT = 32


class Engine:
    """Runs jobs on a backend, one forward pass a step. It is for one thread only."""

    def __init__(
        self, backend: Backend, reuse_prefix: bool = True, proposer: DraftProposer | None = None
    ) -> None:
        self.backend = backend
        self.scheduler = Scheduler(backend.limits, backend.copy, reuse_prefix, proposer)
        # Jobs that wait for their readers. They hold no pages, and resume from the prefix cache.
        self.paused: list[Job] = []
        # The most prompt tokens in the next pass.
        self.prompt_budget = backend.limits.min_chunk_tokens
        self._proposer = proposer

    @property
    def jobs(self) -> list[Job]:
        """The running and waiting jobs."""
        return [*self.scheduler.running, *self.scheduler.waiting]

    @property
    def is_idle(self) -> bool:
        """Whether a step would have nothing to do."""
        if self.scheduler.running or self.scheduler.waiting:
            return False
        return not any(job.can_resume for job in self.paused)

    def submit(self, job: Job) -> None:
        self.scheduler.waiting.append(job)

    def step(self) -> bool:
        """Run one forward pass if there is any work, and return whether there was.

        An error of one job ends that job alone. An error of the backend is raised.
        """
        for job in [job for job in self.paused if job.can_resume]:
            self.paused.remove(job)
            self.submit(job)
        for job in self.jobs:
            if job.is_cancelled:
                self._end(job)
        planned = self.scheduler.plan(self.prompt_budget)
        if not planned:
            return False

        spans = [span for _, span in planned]
        began = time.perf_counter()
        logits = self.backend.forward(spans)
        pass_time = PassTime(began, time.perf_counter())
        self._fit_budget(sum(len(span.tokens) for span in spans), pass_time.ended - began)

        for job, span, rows in self._sample(planned, logits, pass_time):
            try:
                is_complete = job.advance(span, rows, pass_time)
            except Exception as error:
                self._end(job, error)
                continue
            self.scheduler.commit(job, span.start + len(span.tokens))
            if is_complete:
                self._end(job)
            elif job.should_pause:
                self.scheduler.remove(job)
                self.paused.append(job)
        return True

    def fail_step(self, error: Exception) -> None:
        """End the jobs that a failed step was working on. Those that wait still get their turn."""
        # With none running, the fault lay in admitting one, and would only recur.
        for job in list(self.scheduler.running) or self.jobs:
            self._end(job, error)

    def cancel_all(self) -> None:
        """End every job as if it had been cancelled."""
        self.scheduler.waiting.extend(self.paused)
        self.paused.clear()
        for job in self.jobs:
            self._end(job)

    def close(self) -> None:
        """Free the backend, and the draft model if there is one."""
        self.backend.close()
        if self._proposer is not None:
            self._proposer.close()

    def _sample(
        self, planned: list[tuple[Job, Span]], logits: NDArray[np.float32], pass_time: PassTime
    ) -> list[tuple[Job, Span, NDArray[np.float32]]]:
        """Sample every job's first row in one call, and return each sound job with its rows."""
        surviving = []
        prepared_rows = []
        first_row = 0
        for job, span in planned:
            rows = logits[first_row : first_row + span.logits]
            first_row += span.logits
            try:
                prepared = job.prepare_row(rows, pass_time)
            except Exception as error:
                self._end(job, error)
                continue
            surviving.append((job, span, rows))
            if prepared is not None:
                prepared_rows.append(prepared)
        sample_rows(prepared_rows)
        return surviving

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self.scheduler.remove(job)
        job.end(error)

    def _fit_budget(self, tokens: int, seconds: float) -> None:
        """Size the next prompt chunk by the speed of the last pass."""
        if tokens < CHUNK_UNIT or seconds <= 0:
            return
        affordable = int(tokens * STEP_SECONDS / seconds)
        rounded = affordable - affordable % CHUNK_UNIT
        # Where a pass has a fixed cost above STEP_SECONDS, no chunk is short enough.
        self.prompt_budget = max(rounded, self.backend.limits.min_chunk_tokens)
