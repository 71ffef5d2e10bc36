"""Drafts tokens with a smaller model, which has an engine and a cache of its own."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Backend, Span
from exlkit.generation.drafts import MAX_DRAFT_TOKENS
from exlkit.generation.engine import Engine
from exlkit.generation.jobs import Job, PassTime
from exlkit.generation.logits_jobs import PrefillJob


class ModelProposer:
    """Asks the draft model for its greedy continuations, of all jobs in one batch.

    Its prefix cache means that it computes only what is new. A long prompt is computed one chunk
    for each step of the main engine, and its job decodes without drafts until that is done.
    """

    def __init__(self, backend: Backend, main_vocab_size: int) -> None:
        self._engine = Engine(backend)
        self._vocab_size = min(main_vocab_size, backend.limits.vocab_size)

    def propose(self, lengths: Mapping[Job, int]) -> dict[Job, list[int]]:
        engine = self._engine
        budget = min(engine.prompt_budget, engine.backend.limits.max_tokens)
        drafting = {}
        for job, length in lengths.items():
            if max(job.tokens) >= self._vocab_size:
                continue
            draft_job = _GreedyJob(job.tokens, length, self._vocab_size)
            _, cached = engine.scheduler.cached_prefix(draft_job)
            missing = len(job.tokens) - cached
            # What the last step added is always computed. Anything longer counts as a prompt.
            is_prompt = missing > MAX_DRAFT_TOKENS + 1
            if not is_prompt or missing <= budget:
                engine.submit(draft_job)
                drafting[job] = draft_job
            elif budget > 0:
                engine.submit(PrefillJob(job.tokens[: cached + budget]))
            if is_prompt:
                budget -= missing
        try:
            while not engine.is_idle:
                engine.step()
        finally:
            engine.cancel_all()
        return {job: draft_job.draft for job, draft_job in drafting.items()}

    def close(self) -> None:
        self._engine.close()


class _GreedyJob(Job):
    """Extends a sequence by its `length` likeliest tokens."""

    def __init__(self, prompt: list[int], length: int, vocab_size: int) -> None:
        super().__init__(list(prompt))
        self._prompt_length = len(prompt)
        self._length = length
        self._vocab_size = vocab_size

    @property
    def draft(self) -> list[int]:
        return self.tokens[self._prompt_length :]

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    @property
    def settled(self) -> int:
        # A published draft that is then rejected would cost a new page at every step.
        return self._prompt_length

    def advance(self, span: Span, logits: NDArray[np.float32], pass_time: PassTime) -> bool:
        self.tokens += logits[:, : self._vocab_size].argmax(axis=1).tolist()
        return len(self.draft) >= self._length

    def end(self, error: Exception | None) -> None:
        """Do nothing, since the proposer takes whatever has been drafted by then."""
