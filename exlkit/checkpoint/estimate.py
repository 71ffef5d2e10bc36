"""The tensors that a model would have at some width, worked out from its config alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from exlkit.checkpoint.formats import awq, exl2, gptq
from exlkit.checkpoint.formats.quantized import words_for
from exlkit.checkpoint.formats.reader import Format
from exlkit.checkpoint.formats.settings import QuantSettings, quantization_config
from exlkit.checkpoint.headers import DTYPES, Entry
from exlkit.checkpoint.tensors import Tensors
from exlkit.families.decoder import EMBEDDING, Decoder, Experts, Projection
from exlkit.util.errors import CheckpointError
from exlkit.util.files import JsonObject

FLOAT_BITS = 16
# What the quantisers use unless they are told otherwise.
_USUAL_GROUP_SIZE = 128
_USUAL_EXL2_HEAD_BITS = 6

# A module's tensors by suffix, each with its type and shape.
Shapes = dict[str, tuple[str, tuple[int, ...]]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Scheme:
    """How a model is quantised. With no `group_size`, all of a linear's inputs are one group."""

    format: Format
    bits: float
    head_bits: float = FLOAT_BITS
    group_size: int | None = _USUAL_GROUP_SIZE


def choose_scheme(config: JsonObject, settings: QuantSettings, bits: float | None) -> Scheme:
    """Return the scheme that a config states, or the likeliest one for another number of bits."""
    stated = _stated_scheme(config, settings)
    if bits is None:
        if stated is None:
            raise CheckpointError(
                f"{config.source} has no weights beside it, and no quantization_config that gives "
                "their bits. To plan from it alone, give bits (--bits 4, or 16 for floats)."
            )
        return stated
    if bits == FLOAT_BITS:
        return Scheme(format="float", bits=bits)
    if stated is not None and stated.bits == bits:
        return stated
    if stated is not None and stated.format == "exl2":
        return Scheme(format="exl2", bits=bits, head_bits=stated.head_bits)
    if bits in gptq.WIDTHS:
        group_size = _USUAL_GROUP_SIZE if stated is None else stated.group_size
        return Scheme(format="gptq", bits=bits, group_size=group_size)
    return Scheme(format="exl2", bits=bits, head_bits=_USUAL_EXL2_HEAD_BITS)


def estimate_tensors(
    config_path: Path, decoder: Decoder, scheme: Scheme, others: Mapping[str, Entry]
) -> Tensors:
    """Return a decoder's tensors in a scheme, without values or biases, along with `others`."""
    modules: dict[str, Shapes] = {
        EMBEDDING: {"weight": ("F16", (decoder.vocab_size, decoder.hidden_size))}
    }
    for norm in decoder.norms():
        suffixes = ("weight", "bias") if norm.has_bias else ("weight",)
        modules[norm.name] = dict.fromkeys(suffixes, ("F16", norm.shape))
    for layer in decoder.layers:
        gates = set(layer.mlp.gates()) if isinstance(layer.mlp, Experts) else set()
        for projection in layer.projections():
            bits = FLOAT_BITS if projection in gates else scheme.bits
            modules[projection.name] = _linear_shapes(projection, scheme, bits)
    if not decoder.tied_head or scheme.head_bits != FLOAT_BITS:
        modules[decoder.head.name] = _linear_shapes(decoder.head, scheme, scheme.head_bits)

    entries = dict(others)
    for module, shapes in modules.items():
        for suffix, (dtype, shape) in shapes.items():
            name = f"{module}.{suffix}"
            nbytes = math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
            entries[name] = Entry(config_path, name, dtype, shape, start=0, nbytes=nbytes)
    return Tensors.without_values(config_path.parent, [entries])


def _stated_scheme(config: JsonObject, settings: QuantSettings) -> Scheme | None:
    stated = quantization_config(config)
    method = stated.get("quant_method")
    group_size = min(settings.group_sizes, default=None)
    if method == "exl2":
        head_bits = stated.get_positive("head_bits", _USUAL_EXL2_HEAD_BITS)
        return Scheme(format="exl2", bits=stated.get_positive("bits"), head_bits=head_bits)
    if method == "compressed-tensors":
        groups = stated.get_object("config_groups")
        schemes = [groups.get_object(name).get_object("weights") for name in groups.values]
        widest = max(scheme.get_int("num_bits") for scheme in schemes)
        return Scheme(format="compressed-tensors", bits=widest, group_size=group_size)
    if settings.bits is None:
        return None
    if settings.layout == "gemm" or method == "awq":
        if settings.bits != awq.BITS:
            raise stated.invalid("bits", f"{awq.BITS} for AWQ")
        return Scheme(format="awq", bits=settings.bits, group_size=group_size)
    if settings.bits not in gptq.WIDTHS:
        raise stated.invalid("bits", "2, 3, 4 or 8 for GPTQ")
    head_bits = settings.bits if stated.get("lm_head") is True else FLOAT_BITS
    return Scheme(format="gptq", bits=settings.bits, head_bits=head_bits, group_size=group_size)


def _linear_shapes(projection: Projection, scheme: Scheme, bits: float) -> Shapes:
    inputs = projection.inputs
    outputs = projection.outputs
    if scheme.format == "exl2" and bits != FLOAT_BITS:
        return _exl2_shapes(inputs, outputs, bits)
    # Quantisers leave a linear as floats if its outputs do not fill whole words.
    if bits == FLOAT_BITS or outputs * bits % 32:
        return {"weight": ("F16", (outputs, inputs))}

    groups = 1 if scheme.group_size is None else math.ceil(inputs / scheme.group_size)
    input_words = words_for(inputs, int(bits))
    output_words = words_for(outputs, int(bits))
    if scheme.format == "compressed-tensors":
        return {
            "weight_packed": ("I32", (outputs, input_words)),
            "weight_scale": ("F16", (outputs, groups)),
        }
    shapes: Shapes = {
        "qzeros": ("I32", (groups, output_words)),
        "scales": ("F16", (groups, outputs)),
    }
    if scheme.format == "awq":
        shapes["qweight"] = ("I32", (inputs, output_words))
    else:
        shapes["qweight"] = ("I32", (input_words, outputs))
        shapes["g_idx"] = ("I32", (inputs,))
    return shapes


def _exl2_shapes(inputs: int, outputs: int, bits: float) -> Shapes:
    """EXL2's bits are a mean that includes the scales, so the codes get what those leave."""
    columns = exl2.padded(outputs)
    groups = math.ceil(inputs / _USUAL_GROUP_SIZE)
    scale_bits = 4 * groups
    rows = max(1, round((inputs * bits - scale_bits) / 32))
    return {
        "q_weight": ("I32", (rows, columns)),
        "q_scale": ("I32", (groups, columns // 8)),
        "q_scale_max": ("F16", (groups,)),
        "q_groups": ("I16", (2 * groups,)),
        "q_invperm": ("I32", (inputs,)),
    }
