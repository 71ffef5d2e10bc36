"""Times exlkit from the outside, through the public API, sampling and streaming included."""

import itertools
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from exlkit import ExlkitError, Model, Result
from kernels_bench.suite import Case

# Every option is stated, so that a model's generation_config.json cannot change what is timed.
SAMPLING: dict[str, Any] = {
    "temperature": 0.7,
    "top_p": 0.95,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "seed": 0,
    "ignore_eos": True,
}
# exllamav2 captures its CUDA graphs on the 205th pass of each shape, and exlkit sooner.
GRAPH_WARM_UP = 256
CPU_WARM_UP = (Case(64, 0), Case(0, 16))


@dataclass(frozen=True, slots=True)
class Sample:
    """The outcome of one timed run."""

    tokens_per_second: float
    first_token_seconds: float | None = None
    gaps: list[float] = field(default_factory=list)  # seconds between tokens


class Timer:
    """Runs cases on a model, and checks that only a case's depth came from the cache."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._random = random.Random(0)
        self._vocab_size = model.info.vocab_size
        # Two prompts that opened alike would share work. Depths open with 0, and no prompt does.
        self._first_tokens = itertools.cycle(range(1, self._vocab_size))
        self._depth_tokens = [0]

    def warm_up(self, cases: Sequence[Case]) -> None:
        """Run whatever makes the first timed run of each case like the later ones."""
        if runs_on_cpu(self._model):
            for case in CPU_WARM_UP:
                if case.context <= self._model.info.context:
                    self.run(case)
            return
        # A GPU is warm for a shape of batch only when its CUDA graph has been captured.
        for case in cases:
            runs = math.ceil(GRAPH_WARM_UP / case.generate) if case.generate else 1
            for _ in range(runs):
                self.run(case)

    def run(self, case: Case) -> Sample:
        self._depth_tokens += self._random_tokens(case.depth - len(self._depth_tokens))
        prefix = self._depth_tokens[: case.depth]
        if prefix:
            self._model.generate(prefix, max_tokens=1, **SAMPLING)
        # A decode row's prompt is one token, so that each token is one pass, as in llama-bench.
        prompts = [
            [*prefix, next(self._first_tokens), *self._random_tokens(case.prompt - 1)]
            for _ in range(case.streams)
        ]

        began = time.perf_counter()
        if case.streams > 1:
            results = self._model.generate_many(prompts, max_tokens=case.generate, **SAMPLING)
            seconds = time.perf_counter() - began
            _check_counts(case, results)
            return Sample(case.streams * case.generate / seconds)
        stream = self._model.stream(prompts[0], max_tokens=case.generate or 1, **SAMPLING)
        arrivals = [time.perf_counter() for _ in stream]
        _check_counts(case, [stream.result])
        rate = case.timed_tokens / (arrivals[-1] - began)
        gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
        return Sample(rate, arrivals[0] - began, gaps)

    def _random_tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._vocab_size) for _ in range(count)]


def runs_on_cpu(model: Model) -> bool:
    """Return whether no part of a model is on a GPU."""
    return not model.info.gpu_plan


def _check_counts(case: Case, results: Sequence[Result]) -> None:
    for result in results:
        cached = result.metrics.cached_tokens
        generated = result.metrics.generated_tokens
        if cached != case.depth or generated != (case.generate or 1):
            raise ExlkitError(
                f"{case.name} reused {cached} tokens and generated {generated}, so its time "
                "would mislead. Leave cache_tokens unset, or use fewer streams and repetitions."
            )
