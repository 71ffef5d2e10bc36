"""transformers on the CPU, with random float32 weights in the model's shape."""

import inspect
import time

from exlkit.checkpoint.folder import Checkpoint
from exlkit.util.extras import import_extra
from kernels_bench.suite import Case


class Transformers:
    name = "transformers fp32"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._torch = import_extra("torch", "--transformers", "torch transformers")
        transformers = import_extra("transformers", "--transformers", "torch transformers")
        self.version = f"{transformers.__version__}, torch {self._torch.__version__}"
        values = {**checkpoint.config.values, "model_type": checkpoint.architecture.family}
        values.pop("quantization_config", None)
        config = transformers.AutoConfig.for_model(**values)
        self._model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=self._torch.float32
        )
        self._model.eval()
        self.run(Case(8, 0), 1)

    def run(self, case: Case, threads: int) -> float:
        torch, cache = self._torch, None
        parameters = inspect.signature(self._model.forward).parameters
        cache_name = "cache" if "cache" in parameters else "past_key_values"  # it was renamed

        def forward(count: int) -> None:
            nonlocal cache
            ids = torch.randint(self._model.config.vocab_size, (1, count))
            output = self._model(ids, use_cache=True, logits_to_keep=1, **{cache_name: cache})
            cache = getattr(output, cache_name)

        torch.set_num_threads(threads)
        with torch.inference_mode():
            if case.depth:
                forward(case.depth)
            began = time.perf_counter()
            for count in [case.prompt] if case.prompt else [1] * case.generate:
                forward(count)
            return (case.prompt or case.generate) / (time.perf_counter() - began)

    def close(self) -> None:
        del self._model
