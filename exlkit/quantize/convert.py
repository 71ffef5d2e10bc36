"""Converts a float model to EXL2 or GPTQ."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.formats import exl2, gptq
from exlkit.checkpoint.tensors import FLOATS, to_float32
from exlkit.checkpoint.vision import tower_names
from exlkit.families.architecture import EMBEDDING, HEAD, Architecture
from exlkit.quantize.rounding import round_to_exl2, round_to_gptq
from exlkit.quantize.writer import new_folder, write_json, write_tensors
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import ShowProgress, tracked

GROUP_SIZES = (128, 64, 32)

_EXL2_VERSION = "0.3.2"  # of the exllamav2 whose layout is written
_KEPT_FILES = (
    "tokenizer*",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
    "LICENSE*",
    "NOTICE*",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    format: str
    bits: int
    group_size: int
    head_bits: int | None  # None leaves the head in floats, as GPTQ does

    def config(self, *, act_order: bool = False) -> dict[str, Any]:
        """The checkpoint's quantization_config."""
        if self.format == "exl2":
            return {
                "quant_method": "exl2",
                "version": _EXL2_VERSION,
                "bits": float(self.bits),
                "head_bits": self.head_bits,
                "calibration": {"rows": 0, "length": 0, "dataset": "none"},
            }
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": self.bits,
            "group_size": self.group_size,
            "desc_act": act_order,
            "sym": True,
            "lm_head": False,
        }


def make_recipe(
    architecture: Architecture,
    format_name: str,
    bits: int,
    group_size: int | None = None,
    head_bits: int | None = None,
) -> Recipe:
    """Checks the choices and fills in the rest."""
    architecture.require_verified("exlkit quantize")
    is_exl2 = format_name == "exl2"
    widths = exl2.WIDTHS if is_exl2 else gptq.WIDTHS
    for name, value, allowed in (
        ("--bits", bits, widths),
        ("--head-bits", head_bits, widths),
        ("--group-size", group_size, GROUP_SIZES),
    ):
        if value is not None and value not in allowed:
            choices = ", ".join(map(str, sorted(allowed)))
            raise ExlkitError(
                f"{name} is {value}, and for {format_name} should be one of {choices}."
            )
    if head_bits is not None and not is_exl2:
        raise ExlkitError(
            "--head-bits is for exl2. GPTQ leaves the head in float16; drop the flag."
        )

    shapes = architecture.linears(0)
    for module, shape in shapes.items():
        if shape[0] % 32 or shape[1] % 32:
            raise ExlkitError(
                f"{module} has shape {list(shape)}, and {format_name} needs multiples of 32. "
                "This model can run only as it is, in floats."
            )
    dividing = (size for size in GROUP_SIZES if all(k % size == 0 for _, k in shapes.values()))
    return Recipe(
        format=format_name,
        bits=bits,
        group_size=group_size or next(dividing),
        head_bits=(head_bits or max(bits, 6)) if is_exl2 else None,
    )


def quantize(source: Checkpoint, target: Path, recipe: Recipe, progress: ShowProgress) -> None:
    if source.weights.format != "float":
        raise ExlkitError(
            f"{source.folder} is already quantised, as {source.weights.format}. "
            "Rounding it twice would lose more; start from the float model."
        )
    with new_folder(target) as folder:
        write_tensors(folder, _tensors(source, recipe, progress), exl2=recipe.format == "exl2")
        for pattern in _KEPT_FILES:
            for path in filter(Path.is_file, source.folder.glob(pattern)):
                shutil.copyfile(path, folder / path.name)
        config = dict(source.whole_config.values)
        config |= {key: "float16" for key in ("dtype", "torch_dtype") if key in config}
        if recipe.format == "gptq":
            write_json(folder / "quantize_config.json", recipe.config())
        # Last, so that what a killed run leaves behind cannot load.
        write_json(folder / "config.json", config | {"quantization_config": recipe.config()})


def _tensors(
    source: Checkpoint, recipe: Recipe, progress: ShowProgress
) -> Iterator[tuple[str, NDArray[Any]]]:
    stored = source.weights.tensors

    def checked(name: str) -> NDArray[np.float32]:
        values = to_float32(stored.read(name))
        if not max(values.max(), -values.min()) <= np.finfo(np.float16).max:
            raise ExlkitError(
                f"{stored.entries[name].path}: {name} has a value that is NaN or beyond 65504, "
                f"which {recipe.format} cannot store. Check that the file is sound."
            )
        return values

    def as_stored(module: str) -> str:
        """A vision model keeps its text model under a prefix. A tied head has no name there yet."""
        if entry := stored.entries.get(f"{module}.weight"):
            return entry.stored_name.removesuffix(".weight")
        is_nested = stored.entries[f"{EMBEDDING}.weight"].stored_name.startswith("language_model.")
        return f"language_model.{module}" if is_nested else module

    plain = [f"{module}.weight" for module in (EMBEDDING, *source.architecture.all_norms())]
    round_to = round_to_exl2 if recipe.format == "exl2" else round_to_gptq
    for module, linear in tracked(list(source.weights.linears.items()), "Quantising", progress):
        bits = recipe.head_bits if module == HEAD else recipe.bits
        if bits is not None:
            rounded = round_to(checked(f"{linear.module}.weight"), bits, recipe.group_size)
            yield from (
                (f"{as_stored(module)}.{suffix}", values) for suffix, values in rounded.items()
            )
        elif linear.module == module:
            plain.append(f"{module}.weight")
        if f"{module}.bias" in stored:
            plain.append(f"{module}.bias")
    plain += [
        n
        for n in tower_names(stored.entries)
        if source.vision and stored.entries[n].dtype in FLOATS
    ]
    for name in plain:
        yield stored.entries[name].stored_name, checked(name).astype(np.float16)
