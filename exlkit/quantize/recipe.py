"""The choices that say how a model is quantised."""

from dataclasses import dataclass
from typing import Any

from exlkit.checkpoint.formats import exl2, gptq
from exlkit.families.decoder import Decoder, Experts, Projection
from exlkit.families.registry import require_verified
from exlkit.util.errors import CheckpointError, ExlkitError

GROUP_SIZES = (128, 64, 32)

_EXL2_VERSION = "0.3.2"  # of the exllamav2 whose layout is written
_LEAST_DEFAULT_HEAD_BITS = 6


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """A format with its width and its group size."""

    format: str
    bits: int
    group_size: int
    head_bits: int | None  # None leaves the head in floats, as GPTQ does

    def config(self, *, act_order: bool = False) -> dict[str, Any]:
        """Return the `quantization_config` of a checkpoint that is made so."""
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
    decoder: Decoder,
    format_name: str,
    bits: int,
    group_size: int | None = None,
    head_bits: int | None = None,
) -> Recipe:
    """Check these choices against the format and the model, and make those that are left open."""
    require_verified(decoder, "exlkit quantize")
    is_exl2 = format_name == "exl2"
    widths = exl2.WIDTHS if is_exl2 else gptq.WIDTHS
    _check_choice("--bits", bits, widths, format_name)
    _check_choice("--head-bits", head_bits, widths, format_name)
    _check_choice("--group-size", group_size, GROUP_SIZES, format_name)
    if head_bits is not None and not is_exl2:
        raise ExlkitError(
            "--head-bits is for exl2. GPTQ leaves the head in float16; drop the flag."
        )
    if head_bits is None and is_exl2:
        head_bits = max(bits, _LEAST_DEFAULT_HEAD_BITS)

    projections = rounded_projections(decoder)
    for projection in projections:
        if projection.outputs % 32 or projection.inputs % 32:
            raise CheckpointError(
                f"{projection.name} has shape {[projection.outputs, projection.inputs]}, and "
                f"{format_name} needs multiples of 32. This model can run only as it is, in floats."
            )
    if group_size is None:
        input_widths = {projection.inputs for projection in projections}
        group_size = max(
            size for size in GROUP_SIZES if all(width % size == 0 for width in input_widths)
        )
    return Recipe(format=format_name, bits=bits, group_size=group_size, head_bits=head_bits)


def rounded_projections(decoder: Decoder) -> list[Projection]:
    """Return the layers' projections, less the routers, which every quantiser leaves as floats."""
    projections = []
    for layer in decoder.layers:
        gates = set(layer.mlp.gates()) if isinstance(layer.mlp, Experts) else set()
        projections += [projection for projection in layer.projections() if projection not in gates]
    return projections


def _check_choice(flag: str, value: int | None, allowed: tuple[int, ...], format_name: str) -> None:
    if value is not None and value not in allowed:
        choices = ", ".join(map(str, sorted(allowed)))
        raise ExlkitError(f"{flag} is {value}, and for {format_name} should be one of {choices}.")
