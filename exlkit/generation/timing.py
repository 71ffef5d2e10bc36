"""Measures one request on the engine's thread, so that a slow reader changes no figure."""

from exlkit.generation.jobs import PassTime
from exlkit.generation.results import Metrics


class Timing:
    """The stopwatch of one request. All times are from `time.perf_counter`."""

    def __init__(self, prompt_tokens: int, submitted: float, image_seconds: float = 0.0) -> None:
        self._prompt_tokens = prompt_tokens
        self._submitted = submitted
        self._image_seconds = image_seconds
        self._queue_seconds: float | None = None
        self._cached_tokens = 0
        self._computed_tokens = 0
        self._prompt_seconds = 0.0
        self._first_token_time: float | None = None
        self._decode_seconds = 0.0

    def record_pass(self, start: int, tokens: int, time: PassTime) -> None:
        """Record a forward pass that computed `tokens` positions from `start`."""
        if self._queue_seconds is None:
            self._queue_seconds = time.began - self._submitted
            self._cached_tokens = start
        if self._first_token_time is None:
            self._computed_tokens += tokens
            self._prompt_seconds += time.ended - time.began

    def record_token(self, now: float) -> None:
        """Record that a token has been sampled."""
        if self._first_token_time is None:
            self._first_token_time = now
        self._decode_seconds = now - self._first_token_time

    def metrics(self, generated: int, drafted: int = 0, accepted: int = 0) -> Metrics:
        """Return the metrics of a reply with these counts of tokens."""
        first_token_seconds = None
        if self._first_token_time is not None:
            first_token_seconds = self._first_token_time - self._submitted
        return Metrics(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=generated,
            queue_seconds=self._queue_seconds,
            first_token_seconds=first_token_seconds,
            prompt_seconds=self._prompt_seconds,
            decode_seconds=self._decode_seconds,
            prompt_tokens_per_second=_rate(self._computed_tokens, self._prompt_seconds),
            # The first token comes out of the prompt's last pass.
            decode_tokens_per_second=_rate(generated - 1, self._decode_seconds),
            image_seconds=self._image_seconds,
            drafted_tokens=drafted,
            accepted_tokens=accepted,
        )


def _rate(tokens: int, seconds: float) -> float | None:
    return tokens / seconds if tokens > 0 and seconds > 0 else None
