"""GPTQ linears. docs/formats.md describes the format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.quantized import QuantizedWeight, pack_rows, unpack_rows, words_for
from exlkit.checkpoint.formats.reader import Format, StoredLinear
from exlkit.checkpoint.formats.settings import QuantSettings
from exlkit.checkpoint.formats.uniform import from_group_index, read_scales
from exlkit.checkpoint.tensors import FLOATS, Tensors
from exlkit.util.errors import CheckpointError

FORMAT: Format = "gptq"
SUFFIXES: tuple[str, ...] = ("qweight", "qzeros", "scales", "g_idx")
WIDTHS = (2, 3, 4, 8)

_SAMPLED_WORDS = 1 << 14  # of one module's zero points, so that inspecting stays quick
# What a v1 writer subtracted from each word of zero points: 1 in every field.
_ONES = {2: [0x55555555], 4: [0x11111111], 8: [0x01010101]}
_OLD_THREE_BIT_STEP = [0x24924924, 0x92492492, 0x49249249]


def recognizes(linear: StoredLinear) -> bool:
    return f"{linear.module}.qweight" in linear.tensors


def check(linear: StoredLinear) -> int:
    """Check the tensors, and return the width, which may differ from module to module."""
    tensors, module = linear.tensors, linear.module
    groups, _ = tensors.check(f"{module}.scales", FLOATS, None, linear.outputs)
    _, zero_words = tensors.check(f"{module}.qzeros", ["I32"], groups, None)
    bits, spare_bits = divmod(32 * zero_words, linear.outputs)
    if spare_bits or bits not in WIDTHS:
        raise tensors.damaged(
            f"{module}.qzeros",
            f"implies {32 * zero_words / linear.outputs:.3g} bits, and GPTQ has 2, 3, 4 or 8",
        )
    tensors.check(f"{module}.qweight", ["I32"], words_for(linear.inputs, bits), linear.outputs)
    if f"{module}.g_idx" in tensors:
        tensors.check(f"{module}.g_idx", ["I32", "I64"], linear.inputs)
    return bits


def count_groups(linear: StoredLinear) -> int:
    return linear.tensors.entries[f"{linear.module}.scales"].shape[0]


def read(linear: StoredLinear) -> QuantizedWeight:
    tensors, module = linear.tensors, linear.module
    bits = check(linear)
    return from_group_index(
        tensors.read_words(f"{module}.qweight"),
        bits,
        read_scales(tensors, f"{module}.scales"),
        read_zeros(tensors, module, bits, linear.settings),
        read_group_index(tensors, module, linear.inputs, linear.settings),
    )


def read_group_index(
    tensors: Tensors, module: str, inputs: int, settings: QuantSettings
) -> NDArray[Any]:
    """Return the group of each input. Files without act-order may leave it to be derived."""
    groups = tensors.entries[f"{module}.scales"].shape[0]
    if f"{module}.g_idx" in tensors:
        group_of = tensors.read(f"{module}.g_idx")
        if group_of.min() < 0 or group_of.max() >= groups:
            raise tensors.damaged(f"{module}.g_idx", f"names a group outside its {groups}")
        return group_of
    if settings.act_order and groups > 1:
        raise CheckpointError(
            f"{settings.source} in {tensors.folder} has desc_act on, but {module} has no g_idx to "
            "give the order. Set desc_act to false if the inputs are in order."
        )
    # The last group may be short. Then the size is the stated one, or else a power of two.
    sizes = list(settings.group_sizes)
    if inputs % groups == 0:
        sizes.append(inputs // groups)
    sizes += [1 << shift for shift in range(4, 20)]
    for size in sizes:
        if -(-inputs // size) == groups:
            return np.arange(inputs) // size
    raise tensors.damaged(f"{module}.scales", f"has {groups} groups, which {inputs} inputs cannot")


def read_zeros(
    tensors: Tensors, module: str, bits: int, settings: QuantSettings
) -> NDArray[np.uint8]:
    """Return the zero points as [groups, outputs], adding back the 1 that v1 subtracts."""
    words = tensors.read_words(f"{module}.qzeros")
    if settings.layout == "gptq_v2":
        return unpack_rows(words, bits)

    # Before 7.3.2 GPTQModel chose what to subtract by the model's width, not the module's.
    step_bits = bits
    if settings.written_by_gptqmodel_before(7, 3, 2) and settings.bits in WIDTHS:
        step_bits = settings.bits
    # Before 7.0.0 its 3-bit step was not 1 in each field.
    if step_bits == 3 and not settings.written_by_gptqmodel_before(7, 0, 0):
        if words.shape[1] % 3:
            raise tensors.damaged(f"{module}.qzeros", "does not hold whole 3-bit fields")
        fields = (unpack_rows(words, 3) + 1) % 8
        return unpack_rows(pack_rows(fields, 3), bits)
    # The sum is of whole words, as the subtraction was: a zero point of 0 borrowed from the next.
    step = np.array(_ONES.get(step_bits, _OLD_THREE_BIT_STEP), np.uint32)
    return unpack_rows(words + np.resize(step, words.shape[1]), bits)


def zero_point_warning(linear: StoredLinear) -> str | None:
    """Return a warning if the stored zero points suggest that they will be misread."""
    settings = linear.settings
    bits = check(linear)
    words = linear.tensors.read_words(f"{linear.module}.qzeros")
    sampled_groups = 1 + _SAMPLED_WORDS // words.shape[1]
    stored = unpack_rows(words[:sampled_groups], bits)
    middle = 1 << (bits - 1)
    is_v2 = settings.layout == "gptq_v2"
    symmetric_in_other_version = middle - 1 if is_v2 else middle
    if (stored == symmetric_in_other_version).all():
        assumed, likely = ("gptq_v2", "gptq") if is_v2 else ("gptq", "gptq_v2")
        return (
            f"The weights are read as {assumed}, but the zero points of {linear.module} are those "
            f"of a symmetric {likely} file. If the text is noise, set "
            f'"checkpoint_format": "{likely}" in {settings.source or "quantize_config.json"}.'
        )
    if not is_v2 and settings.gptqmodel is None and (stored == 2 * middle - 1).any():
        return (
            f"{linear.module} has zero points of 0, which AutoGPTQ stores in a way that loses "
            "their neighbours. If the text is poor, use a symmetric or gptq_v2 version of the "
            "model."
        )
    return None


def stored_form(
    words: NDArray[np.uint32],
    bits: int,
    scales: NDArray[np.float16],
    zeros: NDArray[np.uint8],
    group_of: NDArray[Any],
) -> dict[str, NDArray[Any]]:
    """Return the tensors that a v1 file holds for a linear, by suffix.

    No zero point may be 0, since readers disagree about how that is stored.
    """
    return {
        "qweight": words.view(np.int32),
        "qzeros": pack_rows(zeros - 1, bits).view(np.int32),
        "scales": scales,
        "g_idx": group_of.astype(np.int32),
    }
