"""exlkit itself without the adapter, as the measure of what an adapter costs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import exlkit
from kernels_bench.suite import Case
from kernels_bench.timed import Timer


class BaseModel:
    name = "no adapter"
    version = ""
    settings = ""

    def __init__(self, folder: Path, settings: Mapping[str, Any], cases: list[Case]) -> None:
        """`settings` are the adapted model's keywords of `load`, with its number of threads."""
        without_adapter: dict[str, Any] = {**settings, "lora": None}
        self._model = exlkit.load(folder, **without_adapter)
        self.weight_bytes: int | None = self._model.status.weight_bytes
        self._timer = Timer(self._model)
        self._timer.warm_up(cases)

    def run(self, case: Case, threads: int) -> float:
        return self._timer.run(case).tokens_per_second

    def close(self) -> None:
        self._model.close()
