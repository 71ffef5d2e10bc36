"""The times of one request."""

from exlkit.generation.results import Metrics


class Timing:
    def __init__(self, prompt_tokens: int, submitted: float, image_seconds: float = 0.0) -> None:
        self._prompt_tokens, self._image_seconds = prompt_tokens, image_seconds
        self._submitted = submitted
        self._queue_seconds: float | None = None
        self._cached_tokens = 0
        self._computed_tokens = 0
        self._prompt_seconds = 0.0
        self._first_token: float | None = None
        self._decode_seconds = 0.0

    def note_pass(self, start: int, tokens: int, began: float, ended: float) -> None:
        """A forward pass computed `tokens` positions from `start`."""
        if self._queue_seconds is None:
            self._queue_seconds, self._cached_tokens = began - self._submitted, start
        if self._first_token is None:
            self._computed_tokens += tokens
            self._prompt_seconds += ended - began

    def note_token(self, now: float) -> None:
        if self._first_token is None:
            self._first_token = now
        self._decode_seconds = now - self._first_token

    def metrics(self, generated: int, drafted: int = 0, accepted: int = 0) -> Metrics:
        first, decode_seconds = self._first_token, self._decode_seconds
        return Metrics(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=generated,
            queue_seconds=self._queue_seconds,
            first_token_seconds=None if first is None else first - self._submitted,
            prompt_seconds=self._prompt_seconds,
            decode_seconds=decode_seconds,
            prompt_tokens_per_second=_rate(self._computed_tokens, self._prompt_seconds),
            decode_tokens_per_second=_rate(generated - 1, decode_seconds),
            image_seconds=self._image_seconds,
            drafted_tokens=drafted,
            accepted_tokens=accepted,
        )


def _rate(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if tokens > 0 and seconds > 0 else None
