"""Speculative decoding: guesses at the next tokens, which one pass then checks.

A draft token is kept only if the sampler picks it anyway, so drafts never change a reply.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol
from weakref import WeakKeyDictionary

from exlkit.generation.jobs import Job

MAX_DRAFT_TOKENS = 8
_MAX_RESTING_STEPS = 32

_NGRAM_TOKENS = 3
_OCCURRENCES_TRIED = 8


class DraftProposer(Protocol):
    """Makes the drafts for all the jobs of one engine."""

    def propose(self, lengths: Mapping[Job, int]) -> dict[Job, list[int]]:
        """Return drafts of at most these lengths for these jobs. Some jobs may get none."""

    def close(self) -> None:
        """Free whatever the proposer holds."""


class DraftPolicy:
    """Sets one request's draft length. Drafts grow while they hit, and shrink and rest if not."""

    def __init__(self) -> None:
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._length = 2
        self._misses = 0  # drafts in a row of which no token was accepted
        self._resting_steps = 0

    def next_length(self) -> int:
        """Return the length of this step's draft, which is 0 during a rest."""
        if self._resting_steps:
            self._resting_steps -= 1
            return 0
        return self._length

    def record(self, drafted: int, accepted: int) -> None:
        """Take the outcome of one draft."""
        self.drafted_tokens += drafted
        self.accepted_tokens += accepted
        if accepted == drafted:
            self._length = min(2 * self._length, MAX_DRAFT_TOKENS)
        else:
            self._length = max(accepted, self._length // 2, 1)
        self._misses = 0 if accepted else self._misses + 1
        if self._misses > 1:
            self._resting_steps = min(2 ** (self._misses - 1), _MAX_RESTING_STEPS)


class NgramProposer:
    """Finds where a job's last tokens occurred before, and proposes what followed there."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Job, _NgramIndex] = WeakKeyDictionary()

    def propose(self, lengths: Mapping[Job, int]) -> dict[Job, list[int]]:
        drafts = {}
        for job, length in lengths.items():
            index = self._indexes.setdefault(job, _NgramIndex())
            drafts[job] = index.continuation(job.tokens, length)
        return drafts

    def close(self) -> None:
        self._indexes.clear()


class _NgramIndex:
    """The positions after each n-gram of one growing sequence."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._next_end = _NGRAM_TOKENS

    def continuation(self, tokens: list[int], max_length: int) -> list[int]:
        for end in range(self._next_end, len(tokens)):
            self._ends[tuple(tokens[end - _NGRAM_TOKENS : end])].append(end)
        self._next_end = max(_NGRAM_TOKENS, len(tokens))

        ends = self._ends.get(tuple(tokens[-_NGRAM_TOKENS:]), [])[-_OCCURRENCES_TRIED:]
        # Each is checked against the tokens, which a rewind may have changed.
        matches = [(_match_length(tokens, end), end) for end in ends if end < len(tokens)]
        match_length, end = max(matches, default=(0, 0))
        # The longer the match, the further it is trusted.
        trusted = max(0, match_length - _NGRAM_TOKENS + 1)
        return tokens[end : end + min(max_length, trusted)]


def _match_length(tokens: list[int], end: int) -> int:
    """Count how many of the last tokens also stand just before `end`."""
    limit = min(end, 2 * MAX_DRAFT_TOKENS)
    for back in range(limit):
        if tokens[end - 1 - back] != tokens[-1 - back]:
            return back
    return limit
