"""Times exlkit from the outside, through the public API, sampling and streaming included."""

import itertools
import random
import time
from dataclasses import dataclass, field
from typing import Any

from exlkit import ExlkitError, Model, Result
from kernels_bench.suite import Case

# Stated, so that a model's generation_config.json cannot change what is timed.
SAMPLING: dict[str, Any] = {
    "temperature": 0.7,
    "top_p": 0.95,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "seed": 0,
    "ignore_eos": True,
}
# exllamav2 captures a CUDA graph on the 205th pass of each shape.
GRAPH_WARM_UP = 256


@dataclass(frozen=True, slots=True)
class Sample:
    tokens_per_second: float
    first_token_seconds: float | None = None
    gaps: list[float] = field(default_factory=list)  # seconds between tokens


class Timer:
    """Only a case's depth comes from the cache, and every timed request is checked for that."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._random = random.Random(0)
        self._vocab = model.info.vocab_size
        # Two prompts that opened alike would share work. Depths open with 0, and no prompt does.
        self._openers = itertools.cycle(range(1, self._vocab))
        self._depth_tokens = [0]

    def run(self, case: Case) -> Sample:
        self._depth_tokens += self._random_tokens(case.depth - len(self._depth_tokens))
        depth = self._depth_tokens[: case.depth]
        if depth:
            self._model.generate(depth, max_tokens=1, **SAMPLING)
        prompts = [
            [*depth, next(self._openers), *self._random_tokens(case.prompt - 1)]
            for _ in range(case.streams)
        ]

        began = time.perf_counter()
        if case.streams > 1:
            results = self._model.generate_many(prompts, max_tokens=case.generate, **SAMPLING)
            seconds = time.perf_counter() - began
            self._check(case, results)
            return Sample(case.streams * case.generate / seconds)
        stream = self._model.stream(prompts[0], max_tokens=case.generate or 1, **SAMPLING)
        arrivals = [time.perf_counter() for _ in stream]
        self._check(case, [stream.result])
        # A decode row's prompt is one token, so that each token is one pass, as in llama-bench.
        rate = (case.prompt or case.generate) / (arrivals[-1] - began)
        gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
        return Sample(rate, arrivals[0] - began, gaps)

    def _random_tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._vocab) for _ in range(count)]

    @staticmethod
    def _check(case: Case, results: list[Result]) -> None:
        for result in results:
            found = result.metrics.cached_tokens, result.metrics.generated_tokens
            if found != (case.depth, case.generate or 1):
                raise ExlkitError(
                    f"{case.name} reused {found[0]} tokens and generated {found[1]}, so its time "
                    "would mislead. Leave cache_tokens unset, or use fewer streams and repetitions."
                )
