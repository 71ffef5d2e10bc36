"""Runs exllamav2's filters, which say at each step which tokens may come next."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from exlkit.compat.sampler import Distribution, Draw, ExllamaSampler, Logits
from exlkit.compat.tensors import Tensor, as_row
from exlkit.util.errors import RequestError, short_repr


class Filter(Protocol):
    """The methods of `ExLlamaV2Filter` that a job calls."""

    def begin(self, prefix_str: str, /) -> None:
        """Start a new completion."""

    def next(self) -> tuple[Collection[int] | None, Collection[int]]:
        """Return the ids that may come next, or None for any, and those that end the job."""

    def feed(self, token: Tensor, /) -> None:
        """Take the token that was sampled, with shape (1, 1)."""


def checked_filters(filters: Sequence[Filter] | None) -> list[Filter]:
    """Return a job's filters as a list, or raise `RequestError` if they are something else."""
    if filters is None:
        return []
    if not isinstance(filters, list | tuple) or not all(map(_is_filter, filters)):
        raise RequestError(
            f"filters is {short_repr(filters)}, and should be a list of objects with the methods "
            "begin, next and feed."
        )
    return list(filters)


class FilterChain:
    """Samples one job's tokens from those that all of its filters allow.

    The filters start at position `start` of the sequence, which is after any healed token. Before
    position `min_length`, `stop_ids` are avoided unless the filters leave no other token.
    `preferred_id` is taken as soon as the filters allow it.
    """

    def __init__(
        self,
        filters: Sequence[Filter],
        *,
        start: int,
        min_length: int,
        stop_ids: Collection[int],
        preferred_id: int | None,
    ) -> None:
        self._filters = filters
        self._start = start
        self._min_length = min_length
        self._stop_ids = list(stop_ids)
        self._preferred_id = preferred_id
        # The position of the token with which a filter ended the job, once there is one.
        self.end_position: int | None = None

    def sample(self, sampler: ExllamaSampler, token_ids: Sequence[int], logits: Logits) -> Draw:
        """Draw the token that follows a sequence, and feed it to the filters."""
        position = len(token_ids)
        # The engine runs on past the end until the job is read, and no filter may see that.
        if position < self._start or self.end_position is not None:
            return sampler.sample(token_ids, logits)
        if position == self._start:
            for token_filter in self._filters:
                token_filter.begin("")

        allowed_ids, end_ids = self._next_ids()
        if position < self._min_length:
            logits[self._stop_ids] = -np.inf
        draw = _sample_among(allowed_ids, sampler, token_ids, logits)
        for token_filter in self._filters:
            token_filter.feed(as_row([draw.token]))
        if draw.token in end_ids:
            self.end_position = position
        return draw

    def _next_ids(self) -> tuple[set[int] | None, set[int]]:
        """Return the ids that every filter allows, and those with which any ends the job."""
        allowed_sets = []
        end_ids: set[int] = set()
        for token_filter in self._filters:
            try:
                allowed, ending = token_filter.next()
            except NotImplementedError as error:
                raise RequestError(
                    f"{type(token_filter).__name__} does not implement next, and exlkit never "
                    "calls mask_logits. Implement next, or use logits_processor of Model.stream."
                ) from error
            if allowed is not None:
                allowed_sets.append(set(allowed))
                end_ids.update(() if ending is None else ending)
        if not allowed_sets:
            return None, end_ids
        allowed_ids = set.intersection(*allowed_sets)
        if self._preferred_id in allowed_ids:
            allowed_ids &= {self._preferred_id}
        return allowed_ids, end_ids


def _sample_among(
    allowed_ids: set[int] | None, sampler: ExllamaSampler, token_ids: Sequence[int], logits: Logits
) -> Draw:
    if allowed_ids is None:
        return sampler.sample(token_ids, logits)
    ids = np.fromiter(allowed_ids, np.intp)
    # exllamav2 pads its logits, so a filter may name ids that the model lacks.
    ids = ids[(ids >= 0) & (ids < len(logits))]
    if len(ids) == 0:
        raise RequestError("No token can be sampled, since the filters together allow none.")
    if len(ids) == 1:
        # As in exllamav2, the only choice is taken even if a setting bans it.
        return Draw(int(ids[0]), 1.0, Distribution(ids, np.ones(1)))
    masked = np.full_like(logits, -np.inf)
    masked[ids] = logits[ids]
    return sampler.sample(token_ids, masked)


def _is_filter(value: object) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("begin", "next", "feed"))
