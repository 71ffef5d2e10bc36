"""Converts a float model to EXL2 or GPTQ."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.hub import LICENCE_FILES
from exlkit.checkpoint.tensors import FLOATS, Tensors, to_float32
from exlkit.checkpoint.vision import tower_names
from exlkit.families.decoder import EMBEDDING, HEAD
from exlkit.quantize.recipe import Recipe, rounded_projections
from exlkit.quantize.rounding import round_to_exl2, round_to_gptq
from exlkit.quantize.staging import new_folder
from exlkit.quantize.writer import write_json, write_tensors
from exlkit.util.errors import CheckpointError
from exlkit.util.progress import ShowProgress, tracked

_KEPT_FILES = (
    "tokenizer*",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "generation_config.json",
    "*processor_config.json",
    *LICENCE_FILES,
)

NamedTensors = Iterator[tuple[str, NDArray[Any]]]


def quantize(source: Checkpoint, target: Path, recipe: Recipe, progress: ShowProgress) -> None:
    """Write a quantised copy of a float model into `target`, which must be absent or empty."""
    if source.weights.format != "float":
        raise CheckpointError(
            f"{source.folder} is already quantised, as {source.weights.format}. "
            "Rounding it twice would lose more; start from the float model."
        )
    with new_folder(target) as folder:
        tensors = _converted_tensors(source, recipe, progress)
        write_tensors(folder, tensors, exl2=recipe.format == "exl2")
        _copy_kept_files(source.folder, folder)
        if recipe.format == "gptq":
            write_json(folder / "quantize_config.json", recipe.config())
        config = dict(source.whole_config.values)
        config |= {key: "float16" for key in ("dtype", "torch_dtype") if key in config}
        # This comes last, so that what a killed run leaves behind cannot load.
        write_json(folder / "config.json", config | {"quantization_config": recipe.config()})


def _copy_kept_files(source: Path, target: Path) -> None:
    for pattern in _KEPT_FILES:
        for path in filter(Path.is_file, source.glob(pattern)):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _converted_tensors(source: Checkpoint, recipe: Recipe, progress: ShowProgress) -> NamedTensors:
    """Yield every tensor of the new checkpoint, under the name that its file is to have."""
    stored = source.weights.tensors
    bits_by_name = {p.name: recipe.bits for p in rounded_projections(source.decoder)}
    if recipe.head_bits is not None:
        bits_by_name[HEAD] = recipe.head_bits
    round_weight = round_to_exl2 if recipe.format == "exl2" else round_to_gptq

    written_modules = {EMBEDDING}
    for name, linear in tracked(list(source.weights.linears.items()), "Quantising", progress):
        # exllamav2 wants each projection apart. Readers of GPTQ want the source's own modules.
        module, rows = linear.module, slice(None)
        if recipe.format == "exl2":
            module, rows = name, linear.part or slice(None)
        if module in written_modules:
            continue
        written_modules.add(module)
        weight = _read_finite(stored, f"{linear.module}.weight", recipe)[rows]
        if name in bits_by_name:
            tensors = round_weight(weight, bits_by_name[name], recipe.group_size)
        else:
            tensors = {"weight": weight.astype(np.float16)}
        if f"{linear.module}.bias" in stored:
            bias = _read_finite(stored, f"{linear.module}.bias", recipe)[rows]
            tensors["bias"] = bias.astype(np.float16)
        for suffix, values in tensors.items():
            yield f"{_file_name_of(module, stored)}.{suffix}", values

    for name in _unrounded_tensors(source):
        values = _read_finite(stored, name, recipe)
        yield stored.entries[name].stored_name, values.astype(np.float16)


def _unrounded_tensors(source: Checkpoint) -> list[str]:
    """Return the names of the tensors outside the linears: embedding, norms and vision tower."""
    stored = source.weights.tensors
    names = [f"{EMBEDDING}.weight"]
    if source.weights.linears[HEAD].module == EMBEDDING and f"{HEAD}.bias" in stored:
        names.append(f"{HEAD}.bias")
    for norm in source.decoder.norms():
        names.append(f"{norm.name}.weight")
        if norm.has_bias:
            names.append(f"{norm.name}.bias")
    if source.vision or source.text_only_class:
        tower = tower_names(stored.entries)
        names += [name for name in tower if stored.entries[name].dtype in FLOATS]
    return names


def _read_finite(stored: Tensors, name: str, recipe: Recipe) -> NDArray[np.float32]:
    """Read a tensor, and raise if float16 cannot hold its values."""
    values = to_float32(stored.read(name))
    # A NaN fails this comparison too.
    if not max(values.max(), -values.min()) <= np.finfo(np.float16).max:
        raise CheckpointError(
            f"{stored.entries[name].path}: {name} has a value that is NaN or beyond 65504, "
            f"which {recipe.format} cannot store. Check that the file is sound."
        )
    return values


def _file_name_of(module: str, stored: Tensors) -> str:
    """Return a module's name with the prefix under which a vision model keeps its text model."""
    if entry := stored.entries.get(f"{module}.weight"):
        return entry.stored_name.removesuffix(".weight")
    embedding = stored.entries[f"{EMBEDDING}.weight"].stored_name
    if module == HEAD:
        return f"language_model.{HEAD}" if embedding.startswith("language_model.") else HEAD
    return embedding.removesuffix("embed_tokens.weight") + module.removeprefix("model.")
