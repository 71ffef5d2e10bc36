"""Decides, block by block, whether exllamav2's quantised kernels can run the weights exactly."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.formats import exl2, gptq
from exlkit.checkpoint.weights import Linear
from exlkit.families.architecture import HEAD, layer_of

Kernel = Literal["exl2", "gptq", "fp16"]

# Permutations are 16-bit.
_MOST_INPUTS = 65535


@dataclass(frozen=True, slots=True, kw_only=True)
class Placement:
    kernel: Kernel
    nbytes: int  # on the device


class Formats:
    """exllamav2 runs an attention or MLP block either all quantised or all in FP16."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.linears: dict[str, Placement] = {}
        blocks: dict[tuple[int | None, bool], dict[str, Linear]] = defaultdict(dict)
        for module, linear in checkpoint.weights.linears.items():
            blocks[layer_of(module), ".self_attn." in module][module] = linear

        reasons: dict[str, int] = defaultdict(int)
        extra_bytes = 0
        for (_, is_attention), block in blocks.items():
            reason = self._obstacle(block, is_attention)
            for module, linear in block.items():
                self.linears[module] = _place(linear, as_floats=reason is not None)
                if reason and linear.format != "float":
                    extra_bytes += self.linears[module].nbytes - linear.nbytes
            if reason:
                reasons[reason] += 1
        self.notice = None
        if reasons:
            listed = "; ".join(f"{count} for {reason}" for reason, count in reasons.items())
            self.notice = (
                f"{sum(reasons.values())} of {len(blocks)} blocks run as FP16, which takes "
                f"{max(extra_bytes, 0) / 2**20:,.1f} MiB more GPU memory ({listed})."
            )

    def _obstacle(self, block: dict[str, Linear], is_attention: bool) -> str | None:
        # A mixture of experts keeps its router in floats.
        formats = {one.format for module, one in block.items() if not module.endswith(".gate")}
        if formats == {"float"}:
            return None
        if len(formats) > 1:
            return "mixing quantised and float linears"
        shape = self._checkpoint.architecture
        if is_attention and shape.has_head_norms and not head_norm_kernel_fits(shape.head_dim):
            return f"head norms of width {shape.head_dim}"
        for module, linear in block.items():
            if linear.format != "float" and (reason := self._linear_obstacle(module, linear)):
                return reason
        return None

    def _linear_obstacle(self, module: str, linear: Linear) -> str | None:
        weights, is_exl2 = self._checkpoint.weights, linear.format == "exl2"
        feeds_activation = module != HEAD and ".self_attn." not in module
        if linear.bits == 8:
            return "8-bit GPTQ"
        # The fused MLP's activation covers whole runs of 64. An EXL2 head is stored padded.
        unit = 64 if feeds_activation else 1 if module == HEAD and is_exl2 else 32
        inner = linear.inputs if module.endswith(("down_proj", "w2", "c_proj")) else linear.outputs
        if inner % unit or linear.inputs % 32 or linear.inputs > _MOST_INPUTS:
            return "widths that the kernels do not cover"
        if module != HEAD and linear.outputs % 32:
            return "widths that the kernels do not cover"
        if is_exl2:
            # Its loader reorders an MLP's inner columns, and leaves their biases where they were.
            if ".self_attn." not in module and weights.bias(module) is not None:
                return "EXL2 biases outside attention"
            bits, sizes = exl2.read_groups(weights.tensors, linear.module)
            is_regular = not (sizes % 32).any() and (np.diff(bits) <= 0).all()
            return None if is_regular else "unusual EXL2 groups"

        groups = weights.tensors.entries[f"{linear.module}.scales"].shape[0]
        group_of = np.arange(linear.inputs) * groups // linear.inputs
        if linear.format == "gptq":
            arguments = weights.tensors, linear.module, linear.inputs, weights.settings
            group_of = np.sort(gptq.read_group_index(*arguments))
        # The kernel is not told the group size. It takes the least power of two that covers.
        guess = 1 << (-(-linear.inputs // groups) - 1).bit_length()
        is_right = guess >= 32 and np.array_equal(group_of, np.arange(linear.inputs) // guess)
        return None if is_right and group_of[-1] == groups - 1 else "their group size"


def head_norm_kernel_fits(head_dim: int) -> bool:
    """It sums over whole warps, of two values a thread."""
    return head_dim % 64 == 0 and head_dim <= 256


def _place(linear: Linear, as_floats: bool) -> Placement:
    columns = exl2.padded(linear.outputs)
    # A bias, two permutations and a group map, and the allocator's rounding of each tensor.
    extras = 2 * columns + 8 * linear.inputs + 4096
    if as_floats or linear.format == "float":
        return Placement(kernel="fp16", nbytes=2 * linear.inputs * columns + extras)
    if linear.format == "exl2":
        return Placement(kernel="exl2", nbytes=linear.nbytes + extras)
    widening = (4 - (linear.bits or 4)) * (linear.inputs + linear.inputs // 32) * columns // 8
    return Placement(kernel="gptq", nbytes=linear.nbytes + widening + extras)
