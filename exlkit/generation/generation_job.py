"""The job that continues a sequence."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.bans import BanGuard
from exlkit.generation.drafts import Drafter
from exlkit.generation.jobs import Job
from exlkit.generation.options import Options
from exlkit.generation.prompt_images import PromptImages
from exlkit.generation.reply import Reply
from exlkit.generation.results import Chunk, FinishReason, Result, TokenLogprob
from exlkit.generation.sampler import Sampler
from exlkit.generation.timing import Timing

if TYPE_CHECKING:
    from exlkit.generation.grammar.constraint import Constraint

Event = Chunk | Result | Exception

# The chunk with which a paced job steps out of the engine, until it is submitted again.
PAUSED = Chunk(text="", token_ids=[])


@dataclass(frozen=True, slots=True)
class Healing:
    """The prompt's last token was taken off, and the reply's first must start with its bytes."""

    allowed: NDArray[np.bool_]
    length: int


class GenerationJob(Job):
    """Emits a Chunk for each token, and then one Result or exception.

    A token is sampled, then held while it might start a banned string, and then released to the
    reply. Until then it can be undone.
    """

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        sampler: Sampler,
        reply: Reply,
        *,
        context: int,
        emit: Callable[[Event], None],
        healing: Healing | None = None,
        constraint: "Constraint | None" = None,
        drafter: Drafter | None = None,
        pictures: PromptImages | None = None,
    ) -> None:
        super().__init__(list(prompt), pictures)
        self._prompt_length = self._released = len(prompt)
        self._sampler, self._reply, self._emit = sampler, reply, emit
        self._healing, self._constraint, self._drafter = healing, constraint, drafter
        wanted = len(prompt) + (options.max_tokens or context)
        self._limit = min(wanted, context)
        self._at_limit: FinishReason = "length" if wanted <= context else "context"
        self._guard = BanGuard(options.banned_strings) if any(options.banned_strings) else None
        self._blocked: dict[int, list[int]] = {}  # tokens that began a banned string, by position
        self._logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self._timing = Timing(
            len(prompt), time.perf_counter(), pictures.seconds if pictures else 0.0
        )
        self._texts: list[str] = []
        self._reason: FinishReason | None = None
        self.pause_every: int | None = None
        self._paused_at = len(prompt)
        self._is_pausing = False

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    @property
    def settled(self) -> int:
        return self._released - 1

    def draft(self, most: int) -> list[int]:
        most = min(most, self._limit - len(self.tokens) - 1)
        is_decoding = len(self.tokens) > self._prompt_length  # or it would count as prompt time
        return (
            self._drafter.draft(self.tokens, most) if self._drafter and most and is_decoding else []
        )

    def advance(self, span: Span, logits: NDArray[np.float32], began: float, ended: float) -> bool:
        self._timing.note_pass(span.start, len(span.tokens), began, ended)
        draft = span.tokens[len(self.tokens) - span.start :]
        accepted = 0
        for row in logits:
            if self._constraint and not self._constraint.wait(ended):
                break  # others must not wait for its mask, so the next pass computes this row again
            token = self._sample(row)
            is_kept = self._review(token)
            if not is_kept or accepted == len(draft) or token != draft[accepted]:
                break
            accepted += 1
            if self._reason:
                break
        if self._drafter and draft:
            self._drafter.note(len(draft), accepted)
        if self.pause_every and self._released >= self._paused_at + self.pause_every:
            self._paused_at, self._is_pausing = self._released, self._reason is None
        return self._reason is not None or self._is_pausing

    def end(self, error: Exception | None) -> None:
        if error is not None or self._is_pausing:
            self._is_pausing = False
            self._emit(error or PAUSED)
            return
        count = self._released - self._prompt_length
        if self._reason is None:
            held, self._reason = self._reply.finish("cancelled")
            if held:
                self._texts.append(held)
                self._emit(Chunk(text=held, token_ids=[]))
        drafts = (self._drafter.drafted, self._drafter.accepted) if self._drafter else (0, 0)
        self._emit(
            Result(
                text="".join(self._texts),
                token_ids=self.tokens[self._prompt_length : self._released],
                prompt_token_ids=self.tokens[: self._prompt_length],
                finish_reason=self._reason,
                metrics=self._timing.metrics(count, *drafts),
                logprobs=self._logprobs and self._logprobs[:count],
            )
        )

    def _sample(self, logits: NDArray[np.float32]) -> int:
        position = len(self.tokens)
        allowed = self._constraint.allowed() if self._constraint else None
        if self._healing and position == self._prompt_length:
            allowed = self._healing.allowed
        token = self._sampler.sample(logits, allowed, self._blocked.get(position, ()))
        self._timing.note_token(time.perf_counter())
        self.tokens.append(token)
        if self._constraint:
            self._constraint.push(token)
        if self._logprobs is not None and self._sampler.logprob:
            self._logprobs.append(self._sampler.logprob)
        return token

    def _review(self, token: int) -> bool:
        """Releases what is safe. False if the new token completed a banned string, and is gone."""
        ending = self._ending()
        safe = held = len(self.tokens) - self._released
        if self._guard and not self._reply.ends_at(token):
            data = self._reply.bytes_of(token)[self._prompt_bytes_in(len(self.tokens) - 1) :]
            safe, undone = self._guard.push(data)
            if undone:
                self._rewind(undone)
                return False
        for _ in range(held if ending else safe):
            if self._reason is None:
                self._release(ending if self._released == len(self.tokens) - 1 else None)
        return True

    def _ending(self) -> FinishReason | None:
        """Why no token may follow those sampled so far, if that is so."""
        constraint, is_at_limit = self._constraint, len(self.tokens) >= self._limit
        if constraint and constraint.is_finished and (is_at_limit or not constraint.can_end_itself):
            return "stop"
        return self._at_limit if is_at_limit else None

    def _prompt_bytes_in(self, position: int) -> int:
        return self._healing.length if self._healing and position == self._prompt_length else 0

    def _release(self, ending: FinishReason | None) -> None:
        token, index = self.tokens[self._released], self._released - self._prompt_length
        text, self._reason = self._reply.push(token, self._prompt_bytes_in(self._released))
        if ending and self._reason is None:
            held, self._reason = self._reply.finish(ending)
            text += held
        self._released += 1
        self._texts.append(text)
        logprobs = self._logprobs and self._logprobs[index : index + 1]
        self._emit(Chunk(text=text, token_ids=[token], logprobs=logprobs))

    def _rewind(self, count: int) -> None:
        position = len(self.tokens) - count
        self._blocked = {
            at: ids for at, ids in self._blocked.items() if self._released <= at <= position
        }
        self._blocked.setdefault(position, []).append(self.tokens[position])
        for _ in range(count):
            self._sampler.penalties.pop(self.tokens.pop())
        if self._constraint:
            self._constraint.pop(count)
        if self._logprobs is not None:
            del self._logprobs[-count:]
