"""Decides which tokens of which jobs the next forward pass computes."""

import math
from collections import deque
from collections.abc import Callable

from exlkit.backends.protocol import Limits, Span
from exlkit.generation.drafts import DraftProposer
from exlkit.generation.jobs import Job
from exlkit.generation.pages import CacheScope, PagePool

# Drafts fill rows that a pass computes almost for free. Past this many, rows cost their full price.
MAX_DRAFTING_ROWS = 12
# The most that one pass returns to the jobs that reduce their logits, such as scoring.
MAX_REDUCED_LOGITS_BYTES = 64 << 20


class Scheduler:
    """Continuous batching with chunked prefill, first come, first served.

    When pages run out, the newest job is preempted: it gives its own pages up and waits. The oldest
    therefore always advances, as any one job fits the pool.
    """

    def __init__(
        self,
        limits: Limits,
        copy_page: Callable[[int, int, int], None],
        reuse_prefix: bool,
        proposer: DraftProposer | None,
    ) -> None:
        self.pool = PagePool(limits.pages, limits.page_size)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._limits = limits
        self._copy_page = copy_page
        self._reuse_prefix = reuse_prefix
        self._proposer = proposer
        self._scopes: dict[Job, CacheScope] = {}  # of the running jobs
        self._max_reduced_rows = max(1, MAX_REDUCED_LOGITS_BYTES // (4 * limits.vocab_size))

    def plan(self, prompt_budget: int) -> list[tuple[Job, Span]]:
        """Return the jobs of the next pass, each with its span.

        Each decoding job gets its next token and any draft. The prompts share `prompt_budget`.
        """
        self._grow_running()
        decoding = [job for job in self.running if len(job.tokens) - job.computed == 1]
        if self._proposer is None:
            planned = [(job, job.span(job.tokens[-1:])) for job in decoding]
        else:
            drafts = self._propose_drafts(self._proposer, decoding)
            planned = [(job, self._drafting_span(job, drafts.get(job, []))) for job in decoding]
        if len(decoding) == len(self.running) and not self.waiting:
            return planned
        decoding_tokens = sum(len(span.tokens) for _, span in planned)
        budget = min(prompt_budget, self._limits.max_tokens - decoding_tokens)
        return planned + self._plan_prompts(budget)

    def commit(self, job: Job, written: int) -> None:
        """Record that a pass wrote a job's positions up to `written`, and publish the final ones.

        Positions that hold a rejected draft, or tokens that were taken back, do not count.
        """
        job.computed = min(written, job.first_wanted)
        end = min(job.computed, job.settled)
        self.pool.publish(self._scopes[job], job.pages, job.cache_keys, job.published, end)
        job.published = end

    def remove(self, job: Job) -> None:
        """Take a running or waiting job out, and release its pages."""
        if job.pages:
            self.running.remove(job)
            del self._scopes[job]
        else:
            self.waiting.remove(job)
        self.pool.release(job.pages)
        job.pages = []
        job.computed = 0
        job.published = 0

    def cached_prefix(self, job: Job) -> tuple[list[int], int]:
        """Return the cached pages that a job could start from, and how many tokens they spare it.

        A job always computes at least its last token, since only a pass can complete it.
        """
        reusable = min(job.settled, job.first_wanted, len(job.tokens) - 1)
        return self.pool.longest_match(self._scope_of(job), job.cache_keys[:reusable])

    def _scope_of(self, job: Job) -> CacheScope:
        return CacheScope(job.adapter, None if self._reuse_prefix else job.cache_group)

    def _pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.pool.page_size)

    def _grow_running(self) -> None:
        """Give each running job the pages for its newest tokens, preempting others if need be."""
        for job in list(self.running):
            # A job that has been preempted in this loop has no pages.
            while job.pages and len(job.pages) * self.pool.page_size < len(job.tokens):
                if self.pool.available:
                    job.pages.append(self.pool.allocate())
                else:
                    newest = self.running[-1]
                    self.remove(newest)
                    self.waiting.appendleft(newest)

    def _propose_drafts(self, proposer: DraftProposer, decoding: list[Job]) -> dict[Job, list[int]]:
        if not decoding:
            return {}
        spare_rows = min(MAX_DRAFTING_ROWS, self._limits.max_tokens) - len(decoding)
        lengths = {}
        for job in decoding:
            limit = min(spare_rows // len(decoding), self._draft_room(job))
            if limit > 0 and (length := job.draft_length(limit)):
                lengths[job] = length
        return proposer.propose(lengths)

    def _draft_room(self, job: Job) -> int:
        """Return the positions that a draft could fill. It takes no page that a job waits for."""
        spare_pages = 0 if self.waiting else self.pool.available
        return (len(job.pages) + spare_pages) * self.pool.page_size - len(job.tokens)

    def _drafting_span(self, job: Job, draft: list[int]) -> Span:
        if draft:
            draft = draft[: self._draft_room(job)]  # other drafts may have taken pages since
            while len(job.pages) < self._pages_for(len(job.tokens) + len(draft)):
                job.pages.append(self.pool.allocate())
        return job.span([job.tokens[-1], *draft])

    def _plan_prompts(self, budget: int) -> list[tuple[Job, Span]]:
        planned = []
        reduced_rows = self._max_reduced_rows
        prefilling = deque(job for job in self.running if len(job.tokens) - job.computed > 1)
        while budget > 0 and reduced_rows > 0:
            # A job is admitted only when it can run at once. By then it can share more pages.
            job = prefilling.popleft() if prefilling else self._admit()
            if job is None:
                break
            end = job.computed + budget
            if job.reduces_logits:
                end = min(end, job.first_wanted + reduced_rows)
            span = job.span(job.tokens[job.computed : end])
            planned.append((job, span))
            budget -= len(span.tokens)
            if job.reduces_logits:
                reduced_rows -= span.logits
        return planned

    def _admit(self) -> Job | None:
        """Start the first waiting job from its cached prefix, if there is room for it."""
        max_running = min(self._limits.max_spans, self._limits.max_tokens)
        if not self.waiting or len(self.running) >= max_running:
            return None
        job = self.waiting[0]
        pool = self.pool
        kept, cached = self.cached_prefix(job)

        # A page that matches in part has to be copied, unless the job can simply go on filling it.
        # That saves a loop over `Model.logits` from using up a page at every step.
        tail = cached % pool.page_size
        source = None
        if tail and not (pool.is_idle(kept[-1]) and pool.token_count(kept[-1]) == tail):
            source = kept.pop()
        fresh_count = self._pages_for(len(job.tokens)) - len(kept)
        if fresh_count + sum(map(pool.is_idle, kept)) > pool.available:
            return None

        self.running.append(self.waiting.popleft())
        self._scopes[job] = self._scope_of(job)
        for page in kept:
            pool.hold(page)
        # Attention without a paged kernel can read consecutive pages in place.
        fresh = sorted(pool.allocate() for _ in range(fresh_count))
        job.pages = kept + fresh
        job.published = cached
        if source is not None:
            job.published -= tail
            if source != fresh[0]:
                self._copy_page(source, fresh[0], tail)
        self.commit(job, cached)
        return job
