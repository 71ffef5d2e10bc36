"""The combinations of a model and its settings that one run measures."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import exlkit
from exlkit.backends.exllama.library import has_nvidia_gpu
from exlkit.loading.opening import find_model
from exlkit.loading.settings import Settings
from exlkit.util.progress import ShowProgress
from kernels_bench.shapes import SHAPES
from kernels_bench.suite import Suite
from kernels_bench.synthetic import write_random_model

_log = logging.getLogger("exlkit.bench")  # The command line shows only exlkit's loggers.


@dataclass(frozen=True, slots=True)
class Variant:
    """A model with its keywords of `load`."""

    name: str
    label: str  # the name, with whatever else sets it apart in this run
    folder: Path
    settings: Mapping[str, Any]

    def describe(self) -> dict[str, Any]:
        """Return what results store about the model. It raises if the model cannot load."""
        info = exlkit.inspect(self.folder, **self.settings)
        return {
            "name": self.name,
            "label": self.label,
            "format": info.format,
            "bits_per_weight": info.bits_per_weight,
            "file_bytes": info.weight_bytes,
            "cache_bits": self.settings.get("cache_bits", 16),
        }


def find_models(names: Sequence[str] | None, progress: ShowProgress) -> dict[str, Path]:
    """Return the folder of each model by its name. No names give the starter model."""
    if not names:
        starter = find_model(None, progress)
        return {starter.name: starter}
    return {name: find_model(name, progress) for name in names}


def write_shapes(suite: Suite, work_folder: Path, progress: ShowProgress) -> dict[str, Path]:
    """Write the suite's random models, unless they are there, and return their folders by name."""
    assert suite.shape is not None
    widths: Sequence[int | None] = suite.bits or (None,)
    choices = list(itertools.product(suite.format or ["gptq"], widths))
    folders = {}
    for format_name, bits in choices:
        full_name = f"{suite.shape}-{format_name}"
        if format_name != "fp16":
            full_name += f"-{bits or 4}bit"
        if suite.group_size:
            full_name += f"-g{suite.group_size}"
        folder = work_folder / full_name
        if not folder.exists():
            config = SHAPES[suite.shape]
            write_random_model(folder, config, format_name, bits, suite.group_size, progress)
        folders[full_name if len(choices) > 1 else suite.shape] = folder
    return folders


def list_variants(
    folders: Mapping[str, Path], settings: Mapping[str, Any], cache_bits: Sequence[int] | None
) -> list[Variant]:
    """Return each model at each width of cache."""
    if Settings(lora=settings.get("lora")).names_its_adapters:
        _log.warning("This measures the base model. To measure an adapter, give --lora no name.")
    # `load` would say so too, but only after the wider caches had been measured.
    if min(cache_bits or [16]) < 8 and not has_nvidia_gpu():
        raise exlkit.ExlkitError("--cache-bits 6 and 4 need an NVIDIA GPU. Use 16 and 8.")
    variants = []
    for name, folder in folders.items():
        if not cache_bits:
            variants.append(Variant(name, name, folder, settings))
            continue
        for bits in cache_bits:
            label = f"{name}, {bits}-bit cache" if len(cache_bits) > 1 else name
            variants.append(Variant(name, label, folder, {**settings, "cache_bits": bits}))
    return variants
