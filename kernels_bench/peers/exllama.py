"""exllamav2's own generator, on the same files and the first GPU."""

import importlib
import math
import time
from typing import Any

from exlkit.backends.exllama.library import import_exllamav2
from exlkit.checkpoint.folder import Checkpoint
from exlkit.util.errors import ExlkitError
from kernels_bench.suite import Case
from kernels_bench.timed import GRAPH_WARM_UP, SAMPLING

DYNAMIC_GENERATOR = "exllamav2 dynamic generator"
STREAMING_GENERATOR = "exllamav2 streaming generator"

_PAGE_SIZE = 256


class Exllama:
    """The dynamic generator, or the slower streaming one where flash-attn cannot run."""

    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        exllamav2 = import_exllamav2()
        generators = importlib.import_module("exllamav2.generator")
        self._torch = importlib.import_module("torch")
        self._is_dynamic = _has_paged_attention(self._torch)
        self._new_job = generators.ExLlamaV2DynamicJob
        self.name = DYNAMIC_GENERATOR if self._is_dynamic else STREAMING_GENERATOR
        self.version = exllamav2.__version__
        self.settings = "flash-attn" if self._is_dynamic else "no flash-attn"
        self.weight_bytes: int | None = None
        try:
            config = exllamav2.ExLlamaV2Config(str(checkpoint.folder))
            # The dynamic generator wants whole pages, and one of them to spare.
            pages = math.ceil(max(context, GRAPH_WARM_UP + 2) / _PAGE_SIZE) + 1
            config.max_seq_len = pages * _PAGE_SIZE
            config.no_flash_attn = not self._is_dynamic
            config.no_sdpa = True  # its default without flash-attn, which is not causal
            self._model = exllamav2.ExLlamaV2(config)
            self._model.load()
            cache = exllamav2.ExLlamaV2Cache(self._model)
            parts = self._model, cache, exllamav2.ExLlamaV2Tokenizer(config)
            if self._is_dynamic:
                self._generator = generators.ExLlamaV2DynamicGenerator(*parts, max_batch_size=1)
            else:
                self._generator = generators.ExLlamaV2StreamingGenerator(*parts)
                self._generator.set_stop_conditions([])
        except (AssertionError, KeyError, RuntimeError, ValueError) as error:
            raise ExlkitError(f"exllamav2 alone cannot load {checkpoint.folder}: {error}") from None
        self._sampling = generators.ExLlamaV2Sampler.Settings(
            temperature=SAMPLING["temperature"],
            top_p=SAMPLING["top_p"],
            top_k=SAMPLING["top_k"],
            token_repetition_penalty=SAMPLING["repetition_penalty"],
        )
        for case in (Case(64, 0), Case(0, GRAPH_WARM_UP)):
            self.run(case, 1)

    def run(self, case: Case, threads: int) -> float:
        torch = self._torch
        length = case.depth + max(case.prompt, 1)
        ids = torch.randint(self._model.config.vocab_size, (1, length))
        if case.depth:
            # Either generator then finds the depth in its cache.
            self._generate(ids[:, : case.depth + 1], 1)
        torch.cuda.synchronize()  # its passes return with their work still queued
        began = time.perf_counter()
        self._generate(ids, case.generate or 1)
        torch.cuda.synchronize()
        return case.timed_tokens / (time.perf_counter() - began)

    def close(self) -> None:
        self._model.unload()
        del self._model, self._generator

    def _generate(self, ids: Any, count: int) -> None:
        generator = self._generator
        if self._is_dynamic:
            generator.enqueue(self._new_job(ids, count, gen_settings=self._sampling))
            while generator.num_remaining_jobs():
                generator.iterate()
        else:
            generator.begin_stream(ids, self._sampling)
            for _ in range(count):
                generator.stream()


def _has_paged_attention(torch: Any) -> bool:
    """Return whether flash-attn is installed, and the first GPU is new enough for it."""
    attention = importlib.import_module("exllamav2.attn")
    major, _ = torch.cuda.get_device_capability(0)
    return bool(attention.has_flash_attn_with_paged and major >= 8)
