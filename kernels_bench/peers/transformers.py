"""transformers on the CPU, with random float32 weights in the model's shapes."""

import inspect
import time
from typing import Any

from exlkit.checkpoint.folder import Checkpoint
from exlkit.util.extras import import_extra
from kernels_bench.suite import Case


class Transformers:
    name = "transformers fp32"
    settings = ""
    weight_bytes: int | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._torch = import_extra("torch", "--transformers", "torch transformers")
        transformers = import_extra("transformers", "--transformers", "torch transformers")
        self.version = f"{transformers.__version__}, torch {self._torch.__version__}"
        values = {**checkpoint.config.values, "model_type": checkpoint.decoder.family}
        values.pop("quantization_config", None)
        config = transformers.AutoConfig.for_model(**values)
        self._model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=self._torch.float32
        )
        self._model.eval()
        # Versions of transformers differ in what they call the cache.
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self.run(Case(8, 0), 1)

    def run(self, case: Case, threads: int) -> float:
        self._torch.set_num_threads(threads)
        with self._torch.inference_mode():
            cache = self._forward(case.depth, None) if case.depth else None
            began = time.perf_counter()
            if case.prompt:
                self._forward(case.prompt, cache)
            for _ in range(case.generate):
                cache = self._forward(1, cache)
            return case.timed_tokens / (time.perf_counter() - began)

    def close(self) -> None:
        del self._model

    def _forward(self, count: int, cache: Any) -> Any:
        """Run some random tokens, and return the cache with them added."""
        ids = self._torch.randint(self._model.config.vocab_size, (1, count))
        output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
        return getattr(output, self._cache_name)
