"""exllamav2's own streaming generator, on the same files and the first GPU."""

import importlib
import time

from exlkit.backends.exllama.library import import_exllamav2
from exlkit.checkpoint.folder import Checkpoint
from exlkit.util.errors import ExlkitError
from kernels_bench.suite import Case
from kernels_bench.timed import GRAPH_WARM_UP, SAMPLING


class Exllama:
    name = "exllamav2 generator"

    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        exllamav2 = import_exllamav2()
        self._torch, self.version = importlib.import_module("torch"), exllamav2.__version__
        generators = importlib.import_module("exllamav2.generator")
        try:
            config = exllamav2.ExLlamaV2Config(str(checkpoint.folder))
            config.max_seq_len = max(context, GRAPH_WARM_UP + 2)
            config.no_sdpa = True  # its default, without flash-attn, is not causal
            self._model = exllamav2.ExLlamaV2(config)
            self._model.load()
            self._generator = generators.ExLlamaV2StreamingGenerator(
                self._model,
                exllamav2.ExLlamaV2Cache(self._model),
                exllamav2.ExLlamaV2Tokenizer(config),
            )
        except (AssertionError, KeyError, RuntimeError, ValueError) as error:
            raise ExlkitError(f"exllamav2 alone cannot load {checkpoint.folder}: {error}") from None
        self._generator.set_stop_conditions([])
        self._settings = generators.ExLlamaV2Sampler.Settings(
            temperature=SAMPLING["temperature"],
            top_p=SAMPLING["top_p"],
            top_k=SAMPLING["top_k"],
            token_repetition_penalty=SAMPLING["repetition_penalty"],
        )
        for case in (Case(64, 0), Case(0, GRAPH_WARM_UP)):
            self.run(case, 1)

    def run(self, case: Case, threads: int) -> float:
        generator, torch = self._generator, self._torch
        ids = torch.randint(self._model.config.vocab_size, (1, case.depth + max(case.prompt, 1)))
        generator.cache.current_seq_len = 0
        if case.depth:
            generator.begin_stream(ids[:, : case.depth + 1], self._settings)
        torch.cuda.synchronize()  # its passes return with their work still queued
        began = time.perf_counter()
        generator.begin_stream(ids, self._settings)
        for _ in range(case.generate or 1):
            generator.stream()
        torch.cuda.synchronize()
        return (case.prompt or case.generate) / (time.perf_counter() - began)

    def close(self) -> None:
        self._model.unload()
        del self._model, self._generator
