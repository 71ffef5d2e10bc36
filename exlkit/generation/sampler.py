"""Chooses each request's next token from its row of logits."""

import functools
import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from exlkit.backends.cpu.machine import instruction_set
from exlkit.generation.candidates import Candidates, Floats, Ids, top_k_ids, truncate
from exlkit.generation.options import Options
from exlkit.generation.penalties import Penalties
from exlkit.generation.results import TokenLogprob
from exlkit.util.errors import BackendError, RequestError

if TYPE_CHECKING:
    from exlkit.backends.cpu._native import Runtime

# The logits, temperature, top-k, top-p, min-p and random quantile of one row.
NativeRow = tuple[Floats, float, int, float, float, float]

# Below this, dividing by the temperature could overflow, and the outcome is greedy anyway.
_GREEDY_BELOW = 1e-5


@dataclass(slots=True)
class PreparedRow:
    """A row of logits with its penalties and masks applied, from which a token will be drawn."""

    logits: Floats
    model_logits: Floats | None  # a copy from before those changes, if logprobs need it
    quantile: float  # the random number
    native_row: NativeRow | None  # None if the request has an option that only NumPy serves
    token: int = -1  # negative until it is drawn


class Sampler:
    """One request's sampler.

    The order is transformers': bias, penalties, temperature, top-k, top-p, min-p, typical, and
    then XTC. Each token takes one random number, so a seed gives the same tokens however the
    request is scheduled or drafted.

    To sample a batch, `prepare` each request's row, pass them all to `sample_rows`, and then
    `finish` each. `sample` does all three for one row.
    """

    def __init__(
        self,
        options: Options,
        prompt: Sequence[int],
        banned: Ids,
        dry_breakers: Collection[int] = (),
        xtc_spared: Collection[int] = (),
    ) -> None:
        self._options = options
        self._random = random.Random(None if options.seed is None else options.seed % 2**65)
        self._banned = banned
        self._xtc_spared = xtc_spared
        temperature = options.temperature or 0.0
        self._temperature = temperature if temperature >= _GREEDY_BELOW else 0.0
        self._needs_numpy = _needs_numpy(options)
        self.penalties = Penalties(options, prompt, dry_breakers)
        self.logprob: TokenLogprob | None = None  # of the last token, if they were asked for

    def sample(
        self,
        logits: Floats,
        allowed: NDArray[np.bool_] | None = None,
        blocked: Sequence[int] = (),
        process: Callable[[Floats], Floats | None] | None = None,
    ) -> int:
        """Return the next token. The arguments are those of `prepare`."""
        row = self.prepare(logits, allowed, blocked, process)
        sample_rows([row])
        return self.finish(row)

    def prepare(
        self,
        logits: Floats,
        allowed: NDArray[np.bool_] | None = None,
        blocked: Sequence[int] = (),
        process: Callable[[Floats], Floats | None] | None = None,
    ) -> PreparedRow:
        """Apply `process`, the bias, the penalties and the masks to `logits`, in place.

        `allowed` is a mask of the tokens that may follow, and `blocked` lists some that may not.
        `process` edits the row or returns another. The model's logprobs are taken before it.
        """
        options = self._options
        model_logits = None
        if options.logprobs is not None and not options.logprobs_after_sampling:
            model_logits = logits.copy()
        if process is not None:
            processed = process(logits)
            if processed is not None:
                logits = processed
        if self.penalties.are_used:
            self.penalties.apply(logits)
        if allowed is not None:
            np.putmask(logits, ~allowed, -np.inf)
        if len(self._banned):
            logits[self._banned] = -np.inf
        for token in blocked:  # these are few, and NumPy is slow to index by a list
            logits[token] = -np.inf

        quantile = 1 - self._random.random()
        native_row = None
        if not self._needs_numpy:
            top_k = min(options.top_k or 0, len(logits))
            top_p = 1.0 if options.top_p is None else options.top_p
            native_row = (logits, self._temperature, top_k, top_p, options.min_p or 0.0, quantile)
        return PreparedRow(logits, model_logits, quantile, native_row)

    def finish(self, row: PreparedRow) -> int:
        """Return the row's token, and record it in `logprob` and the penalties.

        Raises if every token is banned, or if the logits are not finite.
        """
        options = self._options
        if row.token < 0:
            candidates = self._candidates(row.logits)
            row.token = candidates.draw(row.quantile)
            if options.logprobs is not None and options.logprobs_after_sampling:
                sampled_logits = candidates.as_logits(len(row.logits))
                self.logprob = token_logprob(row.token, sampled_logits, options.logprobs)
        if row.model_logits is not None:
            row.model_logits[self._banned] = -np.inf
            self.logprob = token_logprob(row.token, row.model_logits, options.logprobs or 0)
        if self.penalties.are_used:
            self.penalties.push(row.token)
        return row.token

    def _candidates(self, logits: Floats) -> Candidates:
        likeliest = int(logits.argmax())  # the first NaN, if there is one
        max_logit = _check_max_logit(float(logits[likeliest]))
        if not self._temperature:
            return Candidates(np.array([likeliest]), np.ones(1, np.float32))
        return truncate(logits, max_logit, self._temperature, self._options, self._xtc_spared)


def sample_rows(rows: Sequence[PreparedRow], runtime: "Runtime | None" = None) -> None:
    """Draw the tokens of a step's rows in one native call, which releases the GIL.

    The threads of `runtime` share the rows. A row that the native sampler cannot serve is left to
    `Sampler.finish`, which draws it with NumPy or raises that row's own error.
    """
    sample_tokens = native_sampler()
    if sample_tokens is None:
        return
    served = []
    native_rows = []
    for row in rows:
        if row.native_row is not None:
            served.append(row)
            native_rows.append(row.native_row)
    tokens = sample_tokens(native_rows, runtime)
    for row, token in zip(served, tokens, strict=True):
        row.token = token


@functools.cache
def native_sampler() -> Callable[[Sequence[NativeRow], "Runtime | None"], list[int]] | None:
    """Return the extension's sampler, or None if exlkit was installed without a compiler."""
    try:
        from exlkit.backends.cpu._native import sample_tokens
    except ImportError:
        return None
    return functools.partial(sample_tokens, instruction_set())


def token_logprob(token: int, logits: Floats, alternatives: int) -> TokenLogprob:
    """Return a token's logprob, with those of the likeliest tokens. Overwrites `logits`."""
    logits -= _check_max_logit(float(logits.max()))
    log_total = math.log(np.exp(logits).sum(dtype=np.float64))
    top = {}
    if alternatives:
        for other in top_k_ids(logits, 0.0, min(alternatives, len(logits))).tolist():
            if logits[other] > -np.inf:
                top[other] = float(logits[other]) - log_total
    return TokenLogprob(token_id=token, logprob=float(logits[token]) - log_total, top=top)


def _needs_numpy(options: Options) -> bool:
    uses_typical = options.typical_p is not None and options.typical_p < 1
    reports_distribution = options.logprobs is not None and options.logprobs_after_sampling
    return uses_typical or options.xtc_probability > 0 or reports_distribution


def _check_max_logit(max_logit: float) -> float:
    """Return a row's largest logit, or raise if it shows that the row cannot be sampled."""
    if max_logit == -math.inf:
        raise RequestError(
            "No token can be sampled: logit_bias, banned_strings or the grammar bans them all."
        )
    if not math.isfinite(max_logit):
        raise BackendError(
            f"The model's logits hold {max_logit}. Its weights may be damaged, its activations may "
            "overflow 16-bit floats, or a RoPE override may be far out of range."
        )
    return max_logit
