"""Decides from a linear's header which kernel will run it, and what it will take on a GPU."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from exlkit.checkpoint.formats import exl2
from exlkit.checkpoint.weights import Linear

# "gptq8" is the 4-bit GPTQ kernel, run over both halves of 8-bit codes.
Kernel = Literal["exl2", "gptq4", "gptq8", "fp16"]

# The kernels read inputs, and look for the next group, in steps of this many.
KERNEL_STEP = 32
# The fused MLP's activation covers whole runs of this many values.
ACTIVATION_STEP = 64
# 8-bit groups are cut to at most this size. `repack` gives the reason.
MAX_EIGHT_BIT_GROUP = 128
# The kernels' permutations are 16-bit.
_MAX_INPUTS = 65535
# Each tensor of a weight starts at a multiple of this many bytes.
ALIGNMENT = 256
# For each input: its place in the order, twice for 8 bits, and for EXL2 also its group.
_INDEX_BYTES = {"gptq4": 2, "gptq8": 8, "exl2": 6}
# The most tensors that a linear has.
_MAX_TENSORS = 7


def kernel_for(linear: Linear) -> Kernel:
    """Return the kernel that runs a linear exactly."""
    if linear.format == "float" or _obstacle(linear):
        return "fp16"
    if linear.format == "exl2":
        return "exl2"
    return "gptq8" if linear.bits == 8 else "gptq4"


def device_bytes(linear: Linear, outputs: int) -> int:
    """Return what this many of a linear's outputs take on a GPU."""
    kernel = kernel_for(linear)
    columns = exl2.padded(outputs)
    extras = 2 * columns + _MAX_TENSORS * ALIGNMENT  # with a bias
    if kernel == "fp16":
        return 2 * linear.inputs * columns + extras
    extras += _INDEX_BYTES[kernel] * linear.inputs
    if kernel == "exl2":
        # The file's own index, of 4 bytes an input, is not loaded. Each group has 6 bytes of table.
        tables = 6 * (linear.groups or 0)
        divided = linear.nbytes - 4 * linear.inputs - tables
        return divided * columns // exl2.padded(linear.outputs) + tables + extras
    groups = -(-linear.inputs // _kernel_group_size(linear))
    # A group has a 16-bit scale and a 4-bit zero point for each output.
    four_bit_bytes = (linear.inputs + 5 * groups) * columns // 2
    return four_bit_bytes * _halves(kernel) + extras


def dequantized_values(linear: Linear, outputs: int) -> int:
    """Return the size of the buffer into which a pass of many rows dequantises these outputs."""
    kernel = kernel_for(linear)
    return 0 if kernel == "fp16" else _halves(kernel) * linear.inputs * exl2.padded(outputs)


def widening_notice(linears: Iterable[Linear]) -> str | None:
    """Return a warning of the quantised linears that will run as FP16, if there are any."""
    reasons: Counter[str] = Counter()
    extra_bytes = 0
    for linear in linears:
        if linear.format != "float" and (reason := _obstacle(linear)):
            reasons[reason] += 1
            extra_bytes += device_bytes(linear, linear.outputs) - linear.nbytes
    if not reasons:
        return None
    listed = "; ".join(f"{count} for {reason}" for reason, count in reasons.items())
    return (
        f"{reasons.total()} of the quantised linears will run as FP16, which takes "
        f"{extra_bytes / 2**20:,.1f} MiB more GPU memory ({listed})."
    )


def _obstacle(linear: Linear) -> str | None:
    """Return why no quantised kernel can run a quantised linear, or None."""
    is_exl2 = linear.format == "exl2"  # its outputs are stored padded
    covers_inputs = linear.inputs % KERNEL_STEP == 0 and linear.inputs <= _MAX_INPUTS
    if not covers_inputs or (linear.outputs % KERNEL_STEP and not is_exl2):
        return "widths that the kernels do not cover"
    if not is_exl2 and _kernel_group_size(linear) < KERNEL_STEP:
        return f"groups that are no multiple of {KERNEL_STEP}"
    return None


def _kernel_group_size(linear: Linear) -> int:
    """Return the size of the groups that `repack` will make, as far as the header tells."""
    groups = linear.groups or 1
    if groups > 1 and linear.inputs % groups == 0:
        stored_size = linear.inputs // groups
    else:  # the last group is short, and then the size is a power of two
        stored_size = 1 << (-(-linear.inputs // groups) - 1).bit_length()
    if linear.bits == 8:
        return math.gcd(stored_size, linear.inputs, MAX_EIGHT_BIT_GROUP)
    return stored_size & -stored_size


def _halves(kernel: Kernel) -> int:
    return 2 if kernel == "gptq8" else 1
