"""The job that continues a sequence."""

import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.protocol import Span
from exlkit.generation.assembler import ReplyAssembler
from exlkit.generation.bans import BanGuard
from exlkit.generation.channel import Channel
from exlkit.generation.drafts import DraftPolicy
from exlkit.generation.guidance import GuidanceJob
from exlkit.generation.jobs import Job, PassTime
from exlkit.generation.options import Options
from exlkit.generation.processor import ProcessorRunner
from exlkit.generation.prompt_images import PromptImages
from exlkit.generation.reply import Reply
from exlkit.generation.results import FinishReason, Result, TokenLogprob
from exlkit.generation.sampler import PreparedRow, Sampler, sample_rows
from exlkit.generation.timing import Timing
from exlkit.util.errors import RequestError
from exlkit.util.progress import Progress

if TYPE_CHECKING:
    from exlkit.generation.grammar.constraint import Constraint

# Each rewind costs a forward pass, so without a limit one token could cost a whole vocabulary's.
MAX_REWINDS_PER_TOKEN = 1000


@dataclass(frozen=True, slots=True)
class Healing:
    """The prompt's last token was taken off, and the reply's first must start with its bytes."""

    allowed: NDArray[np.bool_]
    byte_count: int


class GenerationJob(Job):
    """Puts a `Chunk` into its channel for each token, and then one `Result` or exception.

    A token is sampled, then held while it might start a banned string, and then released to the
    reply. Until it is released it can be undone.
    """

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        sampler: Sampler,
        reply: Reply,
        assembler: ReplyAssembler,
        channel: Channel,
        *,
        context: int,
        images: PromptImages | None = None,
        healing: Healing | None = None,
        constraint: "Constraint | None" = None,
        ban_guard: BanGuard | None = None,
        processor: ProcessorRunner | None = None,
        guide: GuidanceJob | None = None,
    ) -> None:
        super().__init__(list(prompt), images, options.adapter)
        self._sampler = sampler
        self._reply = reply
        self._assembler = assembler
        self._channel = channel
        self._healing = healing
        self._constraint = constraint
        self._ban_guard = ban_guard
        self._processor = processor
        self._guide = guide
        self._waits_for_guide = False
        if guide is not None:
            context -= max(0, guide.prompt_length - len(prompt))

        # These four are lengths of `tokens`, so they count the prompt too.
        self._prompt_length = len(prompt)
        self._released_length = len(prompt)
        self._min_length = len(prompt) + options.min_tokens
        self._max_length = context
        self._reason_at_max_length: FinishReason = "context"
        if options.max_tokens is not None and len(prompt) + options.max_tokens <= context:
            self._max_length = len(prompt) + options.max_tokens
            self._reason_at_max_length = "length"
        self._only_fills_cache = options.max_tokens == 0

        self._blocked: dict[int, list[int]] = {}  # tokens that began a banned string, by position
        self._logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self._prepared_row: PreparedRow | None = None  # from `prepare_row` until `advance`
        self._finish_reason: FinishReason | None = None
        self._draft_policy = DraftPolicy()
        image_seconds = 0.0 if images is None else images.seconds
        self._timing = Timing(len(prompt), time.perf_counter(), image_seconds)
        channel.progress = Progress("queued", 0, len(prompt))

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) if self._only_fills_cache else len(self.tokens) - 1

    @property
    def settled(self) -> int:
        return len(self.tokens) if self._only_fills_cache else self._released_length - 1

    @property
    def is_cancelled(self) -> bool:
        return self._channel.is_cancelled

    @property
    def should_pause(self) -> bool:
        return self._channel.is_full or self._waits_for_guide

    @property
    def can_resume(self) -> bool:
        if self._guide is not None and not self._guide.is_ready:
            return self.is_cancelled
        return self._channel.has_room

    def draft_length(self, limit: int) -> int:
        limit = min(limit, self._max_length - len(self.tokens) - 1)
        # A draft beside the prompt's last token would count as prompt time.
        if limit <= 0 or len(self.tokens) == self._prompt_length or self._guide is not None:
            return 0
        return min(limit, self._draft_policy.next_length())

    def prepare_row(self, logits: NDArray[np.float32], pass_time: PassTime) -> PreparedRow | None:
        if self._guide is not None:
            self._waits_for_guide = len(logits) > 0 and not self._guide.is_ready
            self.resumes_first = self._waits_for_guide
        if len(logits):
            self._prepared_row = self._prepare(logits[0], pass_time)
        return self._prepared_row

    def advance(self, span: Span, logits: NDArray[np.float32], pass_time: PassTime) -> bool:
        self._timing.record_pass(span.start, len(span.tokens), pass_time)
        if span.start < self._prompt_length:
            self._note_prompt_progress(span.start + len(span.tokens))

        # Each row after the first is valid only if the draft token before it was sampled.
        draft = span.tokens[len(self.tokens) - span.start :]
        accepted = 0
        for row_logits in logits:
            row = self._sampled_row(row_logits, pass_time)
            if row is None:
                break  # its mask or its guide is late, so a later pass computes this row again
            token = self._append_token(row)
            is_kept = self._review(token)
            if not is_kept or accepted == len(draft) or token != draft[accepted]:
                break
            accepted += 1
            if self._finish_reason is not None:
                break
        if draft and len(logits):
            self._draft_policy.record(len(draft), accepted)
        return self._finish_reason is not None

    def end(self, error: Exception | None) -> None:
        if self._guide is not None:
            self._guide.cancel()
        if error is not None:
            self._channel.put(error)
            return
        if self._finish_reason is None:
            held_text, self._finish_reason = self._reply.finish("cancelled")
            chunk = self._assembler.chunk(held_text, [], None, is_last=True)
            if chunk.text or chunk.content or chunk.reasoning or chunk.tool_calls:
                self._channel.put(chunk)
        count = self._released_length - self._prompt_length
        drafts = self._draft_policy
        parts = self._assembler.parts
        result = Result(
            text=self._assembler.text,
            token_ids=self.tokens[self._prompt_length : self._released_length],
            prompt_token_ids=self.tokens[: self._prompt_length],
            finish_reason=self._finish_reason,
            metrics=self._timing.metrics(count, drafts.drafted_tokens, drafts.accepted_tokens),
            logprobs=None if self._logprobs is None else self._logprobs[:count],
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
        )
        self._channel.put(result)

    def _note_prompt_progress(self, computed: int) -> None:
        total = self._prompt_length
        if computed >= total:
            self._channel.progress = Progress("reply", total, total)
            if self._only_fills_cache:
                self._finish_reason = "length"
        elif computed > self._channel.progress.done:  # a preempted job may start further back
            self._channel.progress = Progress("prompt", computed, total)

    def _prepare(self, logits: NDArray[np.float32], pass_time: PassTime) -> PreparedRow | None:
        """Make the next token's logits ready to sample, unless its mask or guide is late."""
        if self._waits_for_guide:
            return None
        if self._constraint is not None and not self._constraint.wait(pass_time.ended):
            return None
        if self._guide is not None:
            logits = self._guide.mix(logits)
        allowed = self._allowed_tokens()
        blocked = self._blocked_tokens(allowed)
        process = None
        if self._processor is not None:
            process = partial(self._processor.run, self.tokens, allowed, blocked)
        return self._sampler.prepare(logits, allowed, blocked, process)

    def _sampled_row(self, logits: NDArray[np.float32], pass_time: PassTime) -> PreparedRow | None:
        """Return the row that the engine has sampled, or else sample this one alone."""
        row = self._prepared_row
        self._prepared_row = None
        if row is None:
            row = self._prepare(logits, pass_time)
            if row is not None:
                sample_rows([row])
        return row

    def _append_token(self, row: PreparedRow) -> int:
        token = self._sampler.finish(row)
        self._timing.record_token(time.perf_counter())
        self.tokens.append(token)
        if self._guide is not None:
            self._guide.push(token)
        if self._constraint is not None:
            self._constraint.push(token)
        if self._logprobs is not None and self._sampler.logprob is not None:
            self._logprobs.append(self._sampler.logprob)
        return token

    def _allowed_tokens(self) -> NDArray[np.bool_] | None:
        """Return a mask of the tokens that may come next, or None if all may."""
        if self._healing is not None and len(self.tokens) == self._prompt_length:
            return self._healing.allowed
        return None if self._constraint is None else self._constraint.allowed()

    def _blocked_tokens(self, allowed: NDArray[np.bool_] | None) -> list[int]:
        """Return the tokens that may not come next, because of banned strings or `min_tokens`."""
        blocked = self._blocked.get(len(self.tokens), [])
        if len(self.tokens) >= self._min_length:
            return blocked
        ending_ids = list(self._reply.ending_ids)
        if prompt_bytes := self._prompt_bytes_at(len(self.tokens)):
            ending_ids = [one for one in ending_ids if self._reply.is_ending(one, prompt_bytes)]
        # A grammar that allows nothing but the end has its way.
        if allowed is not None and allowed.sum() == allowed[ending_ids].sum():
            return blocked
        return blocked + ending_ids

    def _review(self, token: int) -> bool:
        """Release the tokens that the new one makes safe.

        Return False if it completed a banned string, and has been taken back.
        """
        last_reason = self._reason_to_end()
        held = len(self.tokens) - self._released_length
        safe = held
        if self._ban_guard is not None:
            prompt_bytes = self._prompt_bytes_at(len(self.tokens) - 1)
            if not self._reply.is_ending(token, prompt_bytes):
                safe, undone = self._ban_guard.push(self._reply.visible_bytes(token)[prompt_bytes:])
                if undone:
                    self._rewind(undone)
                    return False
        if last_reason is not None:
            safe = held  # nothing will follow that could complete a banned string
        for _ in range(safe):
            is_newest = self._released_length == len(self.tokens) - 1
            self._release(last_reason if is_newest else None)
            if self._finish_reason is not None:
                break
        return True

    def _reason_to_end(self) -> FinishReason | None:
        """Return why no token may follow those sampled so far, or None if one may."""
        is_at_max_length = len(self.tokens) >= self._max_length
        constraint = self._constraint
        if constraint is not None and constraint.is_finished:
            if is_at_max_length or not constraint.can_end_itself:
                return "stop"
            return None  # the next token will be EOS
        return self._reason_at_max_length if is_at_max_length else None

    def _prompt_bytes_at(self, position: int) -> int:
        """Return how many bytes of the token at a position only repeat the healed prompt's end."""
        if self._healing is not None and position == self._prompt_length:
            return self._healing.byte_count
        return 0

    def _release(self, last_reason: FinishReason | None) -> None:
        """Pass the oldest held token to the reader. With a `last_reason`, it ends the reply."""
        position = self._released_length
        token = self.tokens[position]
        text, self._finish_reason = self._reply.push(token, self._prompt_bytes_at(position))
        if last_reason is not None and self._finish_reason is None:
            held_text, self._finish_reason = self._reply.finish(last_reason)
            text += held_text
        self._released_length += 1
        if self._guide is not None:
            self._guide.release()
        index = position - self._prompt_length
        logprobs = None if self._logprobs is None else [self._logprobs[index]]
        is_last = self._finish_reason is not None
        self._channel.put(self._assembler.chunk(text, [token], logprobs, is_last))
        if self._assembler.has_last_call and self._finish_reason != "eos":
            self._finish_reason = "stop"

    def _rewind(self, count: int) -> None:
        """Take back the last tokens, and block the first of them at its position."""
        position = len(self.tokens) - count
        self._blocked = {
            blocked_position: token_ids
            for blocked_position, token_ids in self._blocked.items()
            if self._released_length <= blocked_position <= position
        }
        blocked_here = self._blocked.setdefault(position, [])
        blocked_here.append(self.tokens[position])
        if len(blocked_here) > MAX_REWINDS_PER_TOKEN:
            raise RequestError(
                f"banned_strings has ruled out {MAX_REWINDS_PER_TOKEN} choices for one token of "
                "the reply, which is the limit. Ban less, or use regex to say what is allowed."
            )
        for _ in range(count):
            self._sampler.penalties.pop(self.tokens.pop())
        if self._guide is not None:
            self._guide.pop(count)
        if self._constraint is not None:
            self._constraint.pop(count)
        if self._logprobs is not None:
            del self._logprobs[-count:]
