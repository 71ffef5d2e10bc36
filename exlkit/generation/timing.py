"""The times of one request."""

from exlkit.generation.results import Metrics


class Timing:
    def __init__(self, prompt_tokens: int, submitted: float) -> None:
        self._prompt_tokens = prompt_tokens
        self._submitted = submitted
        self._queue_seconds: float | None = None
        self._cached_tokens = 0
        self._computed_tokens = 0
        self._prompt_seconds = 0.0
        self._generated_tokens = 0
        self._first_token = self._last_token = submitted

    def note_pass(self, start: int, tokens: int, began: float, ended: float) -> None:
        """A forward pass computed `tokens` positions from `start`."""
        if self._queue_seconds is None:
            self._queue_seconds, self._cached_tokens = began - self._submitted, start
        if not self._generated_tokens:
            self._computed_tokens += tokens
            self._prompt_seconds += ended - began

    def note_token(self, now: float) -> None:
        if not self._generated_tokens:
            self._first_token = now
        self._generated_tokens += 1
        self._last_token = now

    def metrics(self) -> Metrics:
        generated, decode_seconds = self._generated_tokens, self._last_token - self._first_token
        return Metrics(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=generated,
            queue_seconds=self._queue_seconds,
            first_token_seconds=self._first_token - self._submitted if generated else None,
            prompt_seconds=self._prompt_seconds,
            decode_seconds=decode_seconds,
            prompt_tokens_per_second=_rate(self._computed_tokens, self._prompt_seconds),
            decode_tokens_per_second=_rate(generated - 1, decode_seconds),
        )


def _rate(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if tokens > 0 and seconds > 0 else None
