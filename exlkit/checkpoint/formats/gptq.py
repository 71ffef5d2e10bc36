"""GPTQ linears. docs/models.md describes the format."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exlkit.checkpoint.formats.quantized import QuantizedWeight, pack_rows, unpack_rows
from exlkit.checkpoint.formats.settings import QuantSettings
from exlkit.checkpoint.tensors import FLOATS, Tensors, to_float32
from exlkit.util.errors import ExlkitError

WIDTHS = (2, 3, 4, 8)
SUFFIXES = ("qweight", "qzeros", "scales", "g_idx")
_SAMPLED_WORDS = 1 << 14  # of one module's zero points, so that inspecting stays quick

# What a v1 writer took from each word of zero points: 1 in every field.
_ONES = {2: [0x55555555], 4: [0x11111111], 8: [0x01010101]}
_OLD_THREE_BIT_STEP = [0x24924924, 0x92492492, 0x49249249]


def check(tensors: Tensors, module: str, outputs: int, inputs: int) -> int:
    """Returns the width, which may differ from module to module."""
    groups, _ = tensors.check(f"{module}.scales", FLOATS, None, outputs)
    _, zero_words = tensors.check(f"{module}.qzeros", ["I32"], groups, None)
    bits, spare = divmod(32 * zero_words, outputs)
    if spare or bits not in WIDTHS:
        raise tensors.damaged(
            f"{module}.qzeros",
            f"implies {32 * zero_words / outputs:.3g} bits, and GPTQ has 2, 3, 4 or 8",
        )
    tensors.check(f"{module}.qweight", ["I32"], -(-inputs * bits // 32), outputs)
    if f"{module}.g_idx" in tensors:
        tensors.check(f"{module}.g_idx", ["I32", "I64"], inputs)
    return bits


def read(
    tensors: Tensors, module: str, outputs: int, inputs: int, settings: QuantSettings
) -> QuantizedWeight:
    bits = check(tensors, module, outputs, inputs)
    group_of = read_group_index(tensors, module, inputs, settings)
    order = np.argsort(group_of, kind="stable")
    used, sizes = np.unique(group_of, return_counts=True)
    zeros = read_zeros(tensors, module, bits, settings)[used]
    return QuantizedWeight(
        outputs=outputs,
        words=tensors.read_words(f"{module}.qweight"),
        inputs=order.astype(np.int32),
        offsets=order.astype(np.int64) * bits,
        group_bits=np.full(len(used), bits, np.int32),
        group_sizes=sizes.astype(np.int32),
        scales=read_scales(tensors, module)[used],
        zeros=None if (zeros == 1 << bits - 1).all() else zeros,
    )


def read_scales(tensors: Tensors, module: str) -> NDArray[np.float16]:
    scales = tensors.read(f"{module}.scales")
    with np.errstate(over="ignore"):
        return scales if scales.dtype == np.float16 else to_float32(scales).astype(np.float16)


def read_group_index(
    tensors: Tensors, module: str, inputs: int, settings: QuantSettings
) -> NDArray[Any]:
    groups = tensors.entries[f"{module}.scales"].shape[0]
    if f"{module}.g_idx" in tensors:
        group_of = tensors.read(f"{module}.g_idx")
        if group_of.min() < 0 or group_of.max() >= groups:
            raise tensors.damaged(f"{module}.g_idx", f"names a group outside its {groups}")
        return group_of
    if settings.act_order and groups > 1:
        raise ExlkitError(
            f"{settings.source} in {tensors.folder} has desc_act on, but {module} has no g_idx to "
            "give the order. Set desc_act to false if the inputs are in order."
        )
    # The last group may be short, and then inputs / groups is not the size.
    powers = (1 << shift for shift in range(4, 20))
    for size in (settings.group_size or 0, *powers, inputs // groups):
        if size > 0 and -(-inputs // size) == groups:
            stated_or_even = size == settings.group_size or inputs % groups
            return np.arange(inputs) // (size if stated_or_even else inputs // groups)
    raise tensors.damaged(f"{module}.scales", f"has {groups} groups, which {inputs} inputs cannot")


def read_zeros(
    tensors: Tensors, module: str, bits: int, settings: QuantSettings
) -> NDArray[np.uint8]:
    words = tensors.read_words(f"{module}.qzeros")
    if settings.layout == "gptq_v2":
        return unpack_rows(words, bits)
    # Undone on whole words, as it was done: a zero point of 0 borrowed from its neighbour.
    # Before 7.3.2 gptqmodel chose the step by the model's width, not the module's, and before 7.0.0
    # its 3-bit step was not 1 in each field.
    writer = settings.gptqmodel
    step_bits = settings.bits if writer and writer < (7, 3, 2) and settings.bits in WIDTHS else bits
    if step_bits == 3 and not (writer and writer < (7, 0, 0)):
        if words.shape[1] % 3:
            raise tensors.damaged(f"{module}.qzeros", "does not hold whole 3-bit fields")
        return unpack_rows(pack_rows((unpack_rows(words, 3) + 1) % 8, 3), bits)
    step = np.array(_ONES.get(step_bits or bits, _OLD_THREE_BIT_STEP), np.uint32)
    return unpack_rows(words + np.resize(step, words.shape[1]), bits)


def zero_point_doubt(
    tensors: Tensors, module: str, bits: int, settings: QuantSettings
) -> str | None:
    """A warning where the stored zero points suggest that they will be misread."""
    words = tensors.read_words(f"{module}.qzeros")
    stored = unpack_rows(words[: 1 + _SAMPLED_WORDS // words.shape[1]], bits)
    middle, is_v2 = 1 << bits - 1, settings.layout == "gptq_v2"
    if (stored == (middle - 1 if is_v2 else middle)).all():
        assumed, likely = ("gptq_v2", "gptq") if is_v2 else ("gptq", "gptq_v2")
        return (
            f"The weights are read as {assumed}, but the zero points of {module} are those of a "
            f'symmetric {likely} file. If the text is noise, set "checkpoint_format": "{likely}" '
            f"in {settings.source or 'quantize_config.json'}."
        )
    if not is_v2 and settings.gptqmodel is None and (stored == 2 * middle - 1).any():
        return (
            f"{module} has zero points of 0, which AutoGPTQ stores in a way that loses their "
            "neighbours. If the text is poor, use a symmetric or gptq_v2 version of the model."
        )
    return None


def stored_form(
    words: NDArray[np.uint32],
    bits: int,
    scales: NDArray[np.float16],
    zeros: NDArray[np.uint8],
    group_of: NDArray[Any],
) -> dict[str, NDArray[Any]]:
    """A v1 linear's tensors, by suffix. No zero point may be 0, on which readers disagree."""
    return {
        "qweight": words.view(np.int32),
        "qzeros": pack_rows(zeros - 1, bits).view(np.int32),
        "scales": scales,
        "g_idx": group_of.astype(np.int32),
    }
