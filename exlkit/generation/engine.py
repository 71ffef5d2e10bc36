"""The loop: plan a pass, run it, and hand each job its logits."""

import time
from typing import NamedTuple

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
# A whole batch of jobs that take this long with their rows is still far within a step.
QUICK_SAMPLING_SECONDS = 0.001


class _Output(NamedTuple):
    """One job's part of a forward pass."""

    job: Job
    span: Span
    rows: NDArray[np.float32]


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
        if self.paused:
            self._resume_paused()
        for job in self.jobs:
            if job.is_cancelled:
                self._end(job)
        planned = self.scheduler.plan(self.prompt_budget)
        if not planned:
            return False

        spans = []
        tokens = 0
        for _, span in planned:
            spans.append(span)
            tokens += len(span.tokens)
        began = time.perf_counter()
        logits = self.backend.forward(spans)
        pass_time = PassTime(began, time.perf_counter())
        if tokens >= CHUNK_UNIT:
            self._fit_budget(tokens, pass_time.ended - began)

        job, span = planned[0]
        if len(planned) == 1 and not job.is_guide:
            self._advance_alone(job, span, logits, pass_time)
        else:
            self._hand_out(planned, logits, pass_time)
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

    def _resume_paused(self) -> None:
        """Put the paused jobs that can go on back into the queue."""
        for job in [job for job in self.paused if job.can_resume]:
            self.paused.remove(job)
            if job.resumes_first:
                self.scheduler.waiting.appendleft(job)
            else:
                self.submit(job)

    def _advance_alone(
        self, job: Job, span: Span, logits: NDArray[np.float32], pass_time: PassTime
    ) -> None:
        """Advance the only job of a pass, which has no turns to take."""
        try:
            prepared = job.prepare_row(logits, pass_time)
            if prepared is not None:
                sample_rows([prepared])
            is_complete = job.advance(span, logits, pass_time)
        except Exception as error:
            self._end(job, error)
            return
        if span.logits:
            # The wall clock is cheaper to read than the thread's. It can only overstate the cost,
            # and the first shared pass corrects that.
            job.sampling_seconds = time.perf_counter() - pass_time.ended
            job.missed_turns = 0
        self._commit(job, span, is_complete)

    def _hand_out(
        self, planned: list[tuple[Job, Span]], logits: NDArray[np.float32], pass_time: PassTime
    ) -> None:
        """Give the jobs their rows, and spend little more than STEP_SECONDS on that.

        Some options take tens of milliseconds a token, and a batch of such jobs would hold up all
        the others. So they take turns. One that misses its turn gets no rows, and the next pass
        computes them again, which changes none of its tokens.
        """
        quick = []
        slow = []
        guides = []
        first_row = 0
        for job, span in planned:
            output = _Output(job, span, logits[first_row : first_row + span.logits])
            first_row += span.logits
            if job.is_guide:
                job.lend_rows(output.rows)
                guides.append(output)
            elif span.logits and job.sampling_seconds > QUICK_SAMPLING_SECONDS:
                slow.append(output)
            else:
                quick.append(output)
        self._advance(quick, pass_time)
        if slow:
            self._advance_in_turns(slow, pass_time)
        if guides:
            self._advance(guides, pass_time)

    def _advance_in_turns(self, slow: list[_Output], pass_time: PassTime) -> None:
        """Advance at least one of these jobs, and as many more as the step has time for."""
        # The costlier a job is, the more turns it has to miss before it comes first.
        slow.sort(key=lambda output: output.job.sampling_seconds / (1 + output.job.missed_turns))
        for output in slow:
            if output is slow[0] or time.perf_counter() < pass_time.ended + STEP_SECONDS:
                output.job.missed_turns = 0
                self._advance([output], pass_time)
            else:
                output.job.missed_turns += 1
                self._advance([output._replace(rows=output.rows[:0])], pass_time)

    def _advance(self, outputs: list[_Output], pass_time: PassTime) -> None:
        """Sample the first row of each of these jobs in one call, and then advance each."""
        # Jobs are timed by this thread's own clock, so that waiting for the GIL is not their cost.
        surviving = []
        prepared_rows = []
        for output in outputs:
            began = time.thread_time()
            try:
                prepared = output.job.prepare_row(output.rows, pass_time)
            except Exception as error:
                self._end(output.job, error)
                continue
            surviving.append((output, time.thread_time() - began))
            if prepared is not None:
                prepared_rows.append(prepared)
        if prepared_rows:
            sample_rows(prepared_rows, self.backend.runtime)

        for (job, span, rows), preparing_seconds in surviving:
            began = time.thread_time()
            try:
                is_complete = job.advance(span, rows, pass_time)
            except Exception as error:
                self._end(job, error)
                continue
            if len(rows):
                job.sampling_seconds = preparing_seconds + time.thread_time() - began
            self._commit(job, span, is_complete)

    def _commit(self, job: Job, span: Span, is_complete: bool) -> None:
        """Record what a pass wrote for a job, and then end or pause the job if that is due."""
        self.scheduler.commit(job, span.start + len(span.tokens))
        if is_complete:
            self._end(job)
        elif job.should_pause:
            self.scheduler.remove(job)
            self.paused.append(job)

    def _end(self, job: Job, error: Exception | None = None) -> None:
        self.scheduler.remove(job)
        job.end(error)

    def _fit_budget(self, tokens: int, seconds: float) -> None:
        """Size the next prompt chunk by the speed of the last pass."""
        if seconds <= 0:
            return
        affordable = int(tokens * STEP_SECONDS / seconds)
        rounded = affordable - affordable % CHUNK_UNIT
        # Where a pass has a fixed cost above STEP_SECONDS, no chunk is short enough.
        self.prompt_budget = max(rounded, self.backend.limits.min_chunk_tokens)
