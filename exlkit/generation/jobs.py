"""The two things that the engine can do with a sequence: continue it, or score it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.reply import Reply
from exlkit.generation.results import Chunk, FinishReason, Result
from exlkit.generation.sampler import Sampler
from exlkit.generation.timing import Timing

Event = Chunk | Result | Exception

# The chunk with which a paced job steps out of the engine, until it is submitted again.
PAUSED = Chunk(text="", token_ids=[])


class Job(ABC):
    """A sequence in the engine. computed <= first_wanted < len(tokens) between steps.

    Other threads may set `cancelled`. All else belongs to the engine's thread.
    """

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.computed = 0  # positions whose keys and values are in `pages`
        self.pages: list[int] = []
        self.cancelled = False

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. No cache can stand in for it."""

    @abstractmethod
    def advance(self, span: Span, logits: NDArray[np.float32], began: float, ended: float) -> bool:
        """Takes the outcome of a forward pass, and returns whether the job is complete."""

    @abstractmethod
    def end(self, error: Exception | None) -> None:
        """Called as it leaves the engine, after its pages are released."""


class Generation(Job):
    """Emits a Chunk for each token, and then one Result or exception."""

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        reply: Reply,
        *,
        max_tokens: int | None,
        context: int,
        emit: Callable[[Event], None],
    ) -> None:
        super().__init__(list(prompt))
        self._prompt_length = len(prompt)
        self._sampler, self._reply, self._emit = sampler, reply, emit
        self._max_tokens, self._context = max_tokens, context
        self._timing = Timing(len(prompt), time.perf_counter())
        self._texts: list[str] = []
        self._reason: FinishReason | None = None
        self.pause_every: int | None = None
        self._is_pausing = False

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def advance(self, span: Span, logits: NDArray[np.float32], began: float, ended: float) -> bool:
        self._timing.note_pass(span.start, len(span.tokens), began, ended)
        if not span.logits:
            return False
        token = self._sampler.sample(logits[0])
        self._timing.note_token(time.perf_counter())
        self.tokens.append(token)
        text, self._reason = self._reply.push(token)
        if self._reason is None and (limit := self._limit_reached()):
            held, self._reason = self._reply.finish(limit)
            text += held
        self._release(text, [token])
        if self._reason is None and self.pause_every:
            self._is_pausing = len(self._texts) % self.pause_every == 0
        return self._reason is not None or self._is_pausing

    def end(self, error: Exception | None) -> None:
        if error is not None:
            self._emit(error)
            return
        if self._is_pausing:
            self._is_pausing = False
            self._emit(PAUSED)
            return
        if self._reason is None:
            held, self._reason = self._reply.finish("cancelled")
            if held:
                self._release(held, [])
        self._emit(
            Result(
                text="".join(self._texts),
                token_ids=self.tokens[self._prompt_length :],
                prompt_token_ids=self.tokens[: self._prompt_length],
                finish_reason=self._reason,
                metrics=self._timing.metrics(),
            )
        )

    def _limit_reached(self) -> FinishReason | None:
        if len(self.tokens) - self._prompt_length == self._max_tokens:
            return "length"
        return "context" if len(self.tokens) >= self._context else None

    def _release(self, text: str, token_ids: list[int]) -> None:
        self._texts.append(text)
        self._emit(Chunk(text=text, token_ids=token_ids))


class Scoring(Job):
    """Collects the logits of every position."""

    def __init__(self, tokens: list[int], vocab_size: int) -> None:
        super().__init__(tokens)
        self.logits: Future[NDArray[np.float32]] = Future()
        self._rows = np.empty((len(tokens), vocab_size), np.float32)
        self._scored = 0

    @property
    def first_wanted(self) -> int:
        return self._scored

    def advance(self, span: Span, logits: NDArray[np.float32], began: float, ended: float) -> bool:
        self._rows[self._scored : self._scored + len(logits)] = logits
        self._scored += len(logits)
        return self._scored == len(self.tokens)

    def end(self, error: Exception | None) -> None:
        if self._scored == len(self.tokens):
            self.logits.set_result(self._rows)
        elif error is not None:
            self.logits.set_exception(error)
        else:
            self.logits.cancel()
