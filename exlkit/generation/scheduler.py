"""Decides which tokens of which jobs the next forward pass computes."""

from collections import deque
from collections.abc import Callable

from exlkit.backends.protocol import Limits, Span
from exlkit.generation.jobs import Job
from exlkit.generation.pages import PagePool

# Drafts fill rows that a pass computes almost for free. Past this many, rows cost their full price.
MAX_DRAFTING_ROWS = 12


class Scheduler:
    """First come, first served.

    When pages run out, the newest job gives its own up and waits. The oldest therefore always
    advances, as any one job fits the pool.
    """

    def __init__(
        self, limits: Limits, copy_page: Callable[[int, int, int], None], reuse_prefix: bool
    ) -> None:
        self.pool = PagePool(limits.pages, limits.page_size)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._limits, self._copy_page, self._reuse_prefix = limits, copy_page, reuse_prefix

    def plan(self, prompt_budget: int) -> list[tuple[Job, Span]]:
        """A token for each job that is decoding, and up to `prompt_budget` for the others."""
        self._grow_running()
        decoding = [job for job in self.running if len(job.tokens) - job.computed == 1]
        spare_rows = min(MAX_DRAFTING_ROWS, self._limits.max_tokens) - len(decoding)
        planned = [(job, self._decoding_span(job, spare_rows // len(decoding))) for job in decoding]
        used = sum(len(span.tokens) for _, span in planned)
        budget = min(prompt_budget, self._limits.max_tokens - used)
        prefilling = deque(job for job in self.running if len(job.tokens) - job.computed > 1)
        # A job is admitted only when it can run at once. By then it can share more of the others'.
        while budget > 0 and (job := prefilling.popleft() if prefilling else self._admit()):
            span = _next_span(job, budget)
            planned.append((job, span))
            budget -= len(span.tokens)
        return planned

    def commit(self, job: Job, written: int) -> None:
        """The cache has a job's positions up to `written`. It may since have refused some."""
        job.computed = min(written, job.first_wanted)
        if self._reuse_prefix:
            end = min(job.computed, job.settled)
            self.pool.record(job.pages, job.cache_keys, job.published, end)
            job.published = end

    def remove(self, job: Job) -> None:
        (self.running if job.pages else self.waiting).remove(job)
        self.pool.release(job.pages)
        job.pages, job.computed, job.published = [], 0, 0

    def _pages_for(self, job: Job) -> int:
        return -(-len(job.tokens) // self.pool.page_size)

    def _decoding_span(self, job: Job, most_drafted: int) -> Span:
        """A draft takes only pages that no job is waiting for."""
        size = self.pool.page_size
        spare_pages = 0 if self.waiting else self.pool.available
        room = min(most_drafted, (len(job.pages) + spare_pages) * size - len(job.tokens))
        draft = job.draft(room) if room > 0 else []
        while len(job.pages) * size < len(job.tokens) + len(draft):
            job.pages.append(self.pool.allocate())
        return job.span([job.tokens[-1], *draft], 1 + len(draft))

    def _grow_running(self) -> None:
        for job in list(self.running):
            while job.pages and len(job.pages) < self._pages_for(job):
                if self.pool.available:
                    job.pages.append(self.pool.allocate())
                else:
                    newest = self.running[-1]
                    self.remove(newest)
                    self.waiting.appendleft(newest)

    def _admit(self) -> Job | None:
        most_running = min(self._limits.max_spans, self._limits.max_tokens)
        if not self.waiting or len(self.running) >= most_running:
            return None
        job, pool = self.waiting[0], self.pool
        matched, length = pool.longest_match(job.cache_keys[: job.settled])
        whole, part = divmod(length, pool.page_size)
        shared, fresh = matched[:whole], self._pages_for(job) - whole
        if fresh + sum(map(pool.is_idle, shared)) > pool.available:
            return None

        self.running.append(self.waiting.popleft())
        for page in shared:
            pool.share(page)
        job.pages = shared + [pool.allocate() for _ in range(fresh)]
        if part and matched[whole] != job.pages[whole]:
            self._copy_page(matched[whole], job.pages[whole], part)
        job.published = length - part
        self.commit(job, length)
        return job


def _next_span(job: Job, budget: int) -> Span:
    start, end = job.computed, min(len(job.tokens), job.computed + budget)
    wanted = max(0, end - max(start, job.first_wanted))
    return job.span(job.tokens[start:end], wanted)
