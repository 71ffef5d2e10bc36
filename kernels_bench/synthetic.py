"""Writes checkpoints and adapters of random weights, laid out as each format's usual tool would."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from exlkit.checkpoint import adapters
from exlkit.checkpoint.formats import exl2, gptq
from exlkit.checkpoint.formats.quantized import pack_rows
from exlkit.families.decoder import EMBEDDING, HEAD, Decoder, Experts, Mlp, Projection
from exlkit.families.registry import read_decoder
from exlkit.quantize.recipe import Recipe, make_recipe
from exlkit.quantize.staging import new_folder
from exlkit.quantize.writer import write_json, write_tensors
from exlkit.util.errors import ExlkitError
from exlkit.util.files import JsonObject
from exlkit.util.progress import ShowProgress, tracked

# A module's tensors, by their suffixes.
StoredTensors = dict[str, NDArray[Any]]
# For each run of a linear's inputs: its share of them, its bits beyond the nominal width, and its
# group size.
WidthMix = tuple[tuple[float, int, int], ...]

# This is how exllamav2's converter mixes a typical layer.
_EXL2_MIX: WidthMix = ((0.05, 2, 32), (0.15, 1, 32), (0.55, 0, 128), (0.25, -1, 64))
# The standard deviation of the logits. How peaked they are decides what sampling costs.
_LOGIT_STD = 3.0


def write_random_model(
    target: Path,
    config: Mapping[str, Any],
    format_name: str,
    bits: int | None = None,
    group_size: int | None = None,
    progress: ShowProgress = False,
) -> None:
    """Write a model folder for a config of any verified family, as gptq, exl2, awq or fp16."""
    decoder = read_decoder(JsonObject("the shape", config))
    if format_name == "fp16" and (bits or group_size):
        raise ExlkitError("fp16 has no bits or group_size. Leave them out.")
    if format_name == "awq" and bits not in (None, 4):
        raise ExlkitError(f"--bits is {bits}, and for awq should be 4.")
    recipe = make_recipe(decoder, format_name, bits or 4, group_size)
    mixes_widths = format_name == "exl2" and group_size is None and recipe.bits in (3, 4)

    config = dict(config)
    if format_name == "awq":
        awq_config = {"quant_method": "awq", "version": "gemm", "group_size": recipe.group_size}
        config["quantization_config"] = awq_config
    elif format_name != "fp16":
        config["quantization_config"] = recipe.config(act_order=True)
    with new_folder(target) as folder:
        tensors = _model_tensors(decoder, recipe, mixes_widths, progress)
        write_tensors(folder, tensors, exl2=format_name == "exl2")
        _write_tokenizer(folder / "tokenizer.json", decoder.vocab_size)
        write_json(folder / "config.json", config)


def write_random_adapter(target: Path, decoder: Decoder, rank: int) -> None:
    """Write a PEFT LoRA adapter for every projection of the attention and the dense MLPs."""
    rng = np.random.default_rng(0)
    tensors = {}
    for layer in decoder.layers:
        projections = list(layer.attention.projections())
        if isinstance(layer.mlp, Mlp):
            projections += layer.mlp.projections()
        for projection in projections:
            prefix = f"base_model.model.{projection.name}"
            a = _random_halves(rng, rank, projection.inputs, weight_std(projection))
            b = _random_halves(rng, rank, projection.outputs, 0.1 / math.sqrt(rank))
            tensors[f"{prefix}.lora_A.weight"] = a
            tensors[f"{prefix}.lora_B.weight"] = np.ascontiguousarray(b.T)
    with new_folder(target) as folder:
        save_file(tensors, folder / adapters.WEIGHTS_FILE)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
        write_json(folder / adapters.CONFIG_FILE, config)


def weight_std(projection: Projection) -> float:
    """Return the standard deviation of a projection's weights that keeps activations moderate."""
    output_std = _LOGIT_STD if projection.name == HEAD else 0.5
    return output_std / math.sqrt(projection.inputs)


def random_words(rng: np.random.Generator, rows: int, columns: int) -> NDArray[np.uint32]:
    """Return a matrix of random 32-bit words. It must have an even number of them."""
    raw = rng.bit_generator.random_raw(rows * columns // 2)
    return raw.view(np.uint32).reshape(rows, columns)


def token_spellings(vocab_size: int) -> list[str]:
    """Return a byte-level vocabulary, whose first two tokens are BOS and EOS.

    Every other id is a piece of text, so that streaming does its usual work.
    """
    spellings = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spellings += [f"Ġw{number}" for number in range(vocab_size - len(spellings))]
    return spellings


def _model_tensors(
    decoder: Decoder, recipe: Recipe, mixes_widths: bool, progress: ShowProgress
) -> Iterator[tuple[str, NDArray[Any]]]:
    rng = np.random.default_rng(0)
    head = decoder.head
    yield f"{EMBEDDING}.weight", _random_halves(rng, head.outputs, head.inputs, weight_std(head))
    for norm in decoder.norms():
        yield f"{norm.name}.weight", np.full(norm.shape, 1 - norm.gain_offset, np.float16)
        if norm.has_bias:
            yield f"{norm.name}.bias", np.zeros(norm.shape, np.float16)

    float_modules = _float_modules(decoder, recipe)
    input_order = np.arange(0)
    reuses_order = _projections_that_reuse_an_input(decoder)
    for projection in tracked(list(decoder.projections()), "Writing", progress):
        if projection.name in float_modules:
            if projection.name != HEAD or not decoder.tied_head:
                shape = projection.outputs, projection.inputs
                yield (
                    f"{projection.name}.weight",
                    _random_halves(rng, *shape, weight_std(projection)),
                )
            continue
        # GPTQ orders inputs by their activations, so linears with one input have one order.
        if recipe.format == "exl2" or projection.name not in reuses_order:
            input_order = rng.permutation(projection.inputs)
        if recipe.format == "exl2":
            groups = _exl2_groups(projection, recipe, mixes_widths)
            stored = _exl2_tensors(rng, projection, input_order, groups)
        else:
            stored = _gptq_or_awq_tensors(rng, projection, input_order, recipe)
        for suffix, values in stored.items():
            yield f"{projection.name}.{suffix}", values


def _float_modules(decoder: Decoder, recipe: Recipe) -> set[str]:
    """Return the names of the projections that the format's tool leaves in float16."""
    if recipe.format == "fp16":
        return {projection.name for projection in decoder.projections()}
    names = set() if recipe.format == "exl2" else {HEAD}
    for layer in decoder.layers:
        if isinstance(layer.mlp, Experts):
            names.update(gate.name for gate in layer.mlp.gates())
    return names


def _projections_that_reuse_an_input(decoder: Decoder) -> set[str]:
    """Return the names of the projections that read the same input as the one before them."""
    names: set[str] = set()
    for layer in decoder.layers:
        names.update((layer.attention.key.name, layer.attention.value.name))
        mlps = [layer.mlp] if isinstance(layer.mlp, Mlp) else [*layer.mlp.experts, layer.mlp.shared]
        names.update(mlp.up.name for mlp in mlps if mlp is not None and mlp.gate is not None)
    return names


def _random_halves(rng: np.random.Generator, rows: int, columns: int, std: float) -> NDArray[Any]:
    # Looking values up in a table is far quicker than drawing each one.
    table = rng.normal(0, std, 1 << 16).astype(np.float16)
    halves: NDArray[np.float16] = table[random_words(rng, rows, columns // 2).view(np.uint16)]
    return halves


def _scale_for(bits: Any, std: float) -> Any:
    """Return the scale that gives evenly drawn codes of this width a standard deviation."""
    return std * math.sqrt(12) / 2.0**bits


def _gptq_or_awq_tensors(
    rng: np.random.Generator, projection: Projection, input_order: NDArray[Any], recipe: Recipe
) -> StoredTensors:
    inputs, outputs, bits = projection.inputs, projection.outputs, recipe.bits
    groups = math.ceil(inputs / recipe.group_size)
    typical_scale = _scale_for(bits, weight_std(projection))
    scales = (typical_scale * rng.uniform(0.8, 1.2, (groups, outputs))).astype(np.float16)
    # Zero points are 2^(bits - 1) or one less: asymmetric, and on average in the codes' middle.
    zeros = 2 ** (bits - 1) - rng.integers(0, 2, (groups, outputs), np.uint8)
    if recipe.format == "gptq":
        words = random_words(rng, inputs * bits // 32, outputs)
        return gptq.stored_form(words, bits, scales, zeros, input_order // recipe.group_size)
    return {
        "qweight": random_words(rng, inputs, outputs // 8).view(np.int32),
        "qzeros": pack_rows(zeros, 4).view(np.int32),
        "scales": scales,
    }


def _exl2_groups(projection: Projection, recipe: Recipe, mixes_widths: bool) -> NDArray[Any]:
    """Return a row of (bits, size) for each group of a projection's inputs."""
    bits = recipe.bits
    mix: WidthMix = ((1.0, 0, recipe.group_size),)
    if projection.name == HEAD:
        bits = recipe.head_bits or bits
    elif mixes_widths:
        mix = _EXL2_MIX

    groups = []
    covered = 0
    share_so_far = 0.0
    for share, extra_bits, group_size in mix:
        share_so_far += share
        while covered < min(round(share_so_far * projection.inputs), projection.inputs):
            size = min(group_size, projection.inputs - covered)
            groups.append((bits + extra_bits, size))
            covered += size
    return np.array(groups)


def _exl2_tensors(
    rng: np.random.Generator,
    projection: Projection,
    input_order: NDArray[Any],
    groups: NDArray[Any],
) -> StoredTensors:
    bits, sizes = groups.T
    columns = exl2.padded(projection.outputs)
    words = random_words(rng, int((bits * sizes).sum()) // 32, columns)
    scale_codes = rng.integers(13, 16, (len(groups), columns), np.uint8)
    largest_scales = _scale_for(bits, weight_std(projection)).astype(np.float16)
    return exl2.stored_form(words, bits, sizes, scale_codes, largest_scales, input_order)


def _write_tokenizer(path: Path, vocab_size: int) -> None:
    spellings = token_spellings(vocab_size)
    vocabulary = {spelling: token for token, spelling in enumerate(spellings)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(spellings[:2])
    tokenizer.save(str(path))
