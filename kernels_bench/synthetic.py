"""Writes a checkpoint of random weights, laid out as the format's usual tool would."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from exlkit.checkpoint.formats import exl2, gptq
from exlkit.checkpoint.formats.quantized import pack_rows
from exlkit.families.architecture import EMBEDDING, HEAD, Architecture, read_architecture
from exlkit.families.registry import read_decoder
from exlkit.quantize.recipe import Recipe, make_recipe
from exlkit.quantize.staging import new_folder
from exlkit.quantize.writer import write_json, write_tensors
from exlkit.util.errors import ExlkitError
from exlkit.util.files import JsonObject
from exlkit.util.progress import tracked

Stored = dict[str, NDArray[Any]]

# As exllamav2's converter mixes a layer: the share of inputs, extra bits, and group size.
_EXL2_MIX = ((0.05, 2, 32), (0.15, 1, 32), (0.55, 0, 128), (0.25, -1, 64))
# The spread of the logits. A trained model's are peaked, which decides what sampling costs.
_LOGIT_SPREAD = 3.0


def write_random_model(
    target: Path,
    config: Mapping[str, Any],
    format_name: str,
    bits: int | None = None,
    group_size: int | None = None,
    progress: bool = False,
) -> None:
    shape = read_architecture(JsonObject("the shape", config))
    if format_name == "fp16" and (bits or group_size):
        raise ExlkitError("fp16 has no bits or group_size. Leave them out.")
    if format_name == "awq" and bits not in (None, 4):
        raise ExlkitError(f"--bits is {bits}, and for awq should be 4.")
    recipe = make_recipe(
        read_decoder(JsonObject("the shape", config)), format_name, bits or 4, group_size
    )
    settings = {
        "gptq": recipe.config(act_order=True),
        "exl2": recipe.config(),
        "awq": {"quant_method": "awq", "version": "gemm", "group_size": recipe.group_size},
    }
    mixed = format_name == "exl2" and group_size is None and recipe.bits in (3, 4)
    with new_folder(target) as folder:
        tensors = _tensors(shape, recipe, mixed, progress)
        write_tensors(folder, tensors, exl2=format_name == "exl2")
        _write_tokenizer(folder / "tokenizer.json", shape.vocab_size)
        quantization = (
            {"quantization_config": settings[format_name]} if format_name in settings else {}
        )
        write_json(folder / "config.json", {**config, **quantization})


def _tensors(
    shape: Architecture, recipe: Recipe, mixed: bool, progress: bool
) -> Iterator[tuple[str, NDArray[Any]]]:
    rng = np.random.default_rng(0)
    head_spread = _LOGIT_SPREAD / math.sqrt(shape.hidden_size)
    yield f"{EMBEDDING}.weight", _halves(rng, shape.vocab_size, shape.hidden_size, head_spread)
    for module, width in shape.all_norms().items():
        yield f"{module}.weight", np.ones(width, np.float16)
    order = np.arange(0)
    for module, (outputs, inputs) in tracked(
        list(shape.all_linears().items()), "Writing", progress
    ):
        spread = head_spread if module == HEAD else 0.5 / math.sqrt(inputs)
        # GPTQ orders inputs by their activations, so linears with one input have one order.
        if recipe.format == "exl2" or not module.endswith(("k_proj", "v_proj", "up_proj")):
            order = rng.permutation(inputs)
        if recipe.format == "exl2":
            bits = recipe.head_bits or recipe.bits if module == HEAD else recipe.bits
            mix = _EXL2_MIX if mixed and module != HEAD else ((1.0, 0, recipe.group_size),)
            stored = _exl2(rng, outputs, order, _groups(inputs, bits, mix), spread)
        elif module == HEAD and shape.tied_head:
            continue
        elif module == HEAD or recipe.format == "fp16":
            stored = {"weight": _halves(rng, outputs, inputs, spread)}
        else:
            stored = _gptq_or_awq(rng, outputs, order, recipe, spread)
        yield from ((f"{module}.{suffix}", values) for suffix, values in stored.items())


def random_words(rng: np.random.Generator, rows: int, columns: int) -> NDArray[np.uint32]:
    return rng.bit_generator.random_raw(rows * columns // 2).view(np.uint32).reshape(rows, columns)


def _halves(rng: np.random.Generator, rows: int, columns: int, spread: float) -> NDArray[Any]:
    levels = rng.normal(0, spread, 1 << 16).astype(np.float16)  # far quicker than a draw each
    halves: NDArray[np.float16] = levels[random_words(rng, rows, columns // 2).view(np.uint16)]
    return halves


def _step(bits: Any, spread: float) -> Any:
    """The scale that gives evenly drawn codes this standard deviation."""
    return spread * math.sqrt(12) / 2.0**bits


def _gptq_or_awq(
    rng: np.random.Generator, outputs: int, order: NDArray[Any], recipe: Recipe, spread: float
) -> Stored:
    inputs, bits = len(order), recipe.bits
    groups = -(-inputs // recipe.group_size)
    scales = (_step(bits, spread) * rng.uniform(0.8, 1.2, (groups, outputs))).astype(np.float16)
    # Zero points are 2^(bits - 1) or one less: asymmetric, and on average in the codes' middle.
    zeros = (1 << bits - 1) - rng.integers(0, 2, (groups, outputs), np.uint8)
    if recipe.format == "gptq":
        words = random_words(rng, inputs * bits // 32, outputs)
        return gptq.stored_form(words, bits, scales, zeros, order // recipe.group_size)
    return {
        "qweight": random_words(rng, inputs, outputs // 8).view(np.int32),
        "qzeros": pack_rows(zeros, 4).view(np.int32),
        "scales": scales,
    }


def _groups(inputs: int, bits: int, mix: tuple[tuple[float, int, int], ...]) -> NDArray[Any]:
    """Rows of width and size."""
    groups, done, share_done = [], 0, 0.0
    for share, extra_bits, size in mix:
        share_done += share
        while done < min(round(share_done * inputs), inputs):
            groups.append((bits + extra_bits, min(size, inputs - done)))
            done += groups[-1][1]
    return np.array(groups)


def _exl2(
    rng: np.random.Generator, outputs: int, order: NDArray[Any], groups: NDArray[Any], spread: float
) -> Stored:
    bits, sizes = groups.T
    columns = exl2.padded(outputs)
    words = random_words(rng, int((bits * sizes).sum()) // 32, columns)
    scale_codes = rng.integers(13, 16, (len(groups), columns), np.uint8)
    largest = _step(bits, spread).astype(np.float16)
    return exl2.stored_form(words, bits, sizes, scale_codes, largest, order)


def _write_tokenizer(path: Path, vocab_size: int) -> None:
    """Every id is a piece of text, so that streaming does its usual work."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġw{number}" for number in range(vocab_size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(pieces[:2])
    tokenizer.save(str(path))
