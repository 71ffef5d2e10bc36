"""Ways to make a `Decoder` forget one difference from Llama, to show that a test would notice."""

from dataclasses import fields, is_dataclass, replace

from exlkit.families.decoder import Attention, Decoder, Experts, Layer, Mlp, Norm

# Each quirk is the class of the part that has it, and the values that take it away.
QUIRKS = {
    "embedding scale": (Decoder, {"embedding_scale": 1.0}),
    "logit scale": (Decoder, {"logit_scale": 1.0}),
    "logit cap": (Decoder, {"logit_softcap": None}),
    "residual scale": (Layer, {"residual_scale": 1.0}),
    "norm on the attention's output": (Layer, {"attention_output_norm": None}),
    "norm on the MLP's output": (Layer, {"mlp_output_norm": None}),
    "gain of 1 + w": (Norm, {"gain_offset": 0.0}),
    "LayerNorm": (Norm, {"kind": "rms"}),
    "norm bias": (Norm, {"has_bias": False}),
    "head norms": (Attention, {"query_norm": None, "key_norm": None}),
    "score cap": (Attention, {"softcap": None}),
    "window": (Attention, {"window": None}),
    "RoPE by layer": (Attention, {"rope_table": 0}),
    "interleaved RoPE": (Attention, {"interleaved_rope": False}),
    "GELU": (Mlp, {"activation": "silu"}),
    "renormalised routing": (Experts, {"renormalize": False}),
    "shared expert": (Experts, {"shared": None, "shared_gate": None}),
}


def without_each_quirk(decoder):
    """Yield the name of each quirk that the decoder has, and the decoder without it."""
    quirks = QUIRKS | {"score scale": (Attention, {"scale": decoder.head_dim**-0.5})}
    for name, (part_class, values) in quirks.items():
        changed = _replace_everywhere(decoder, part_class, values)
        if changed != decoder:
            yield name, changed
    if decoder.layers[0].mlp_norm is None:
        layers = tuple(replace(layer, mlp_norm=layer.attention_norm) for layer in decoder.layers)
        yield "parallel blocks", replace(decoder, layers=layers)


def _replace_everywhere(part, part_class, values):
    if isinstance(part, tuple):
        return tuple(_replace_everywhere(item, part_class, values) for item in part)
    if not is_dataclass(part):
        return part
    changes = {
        field.name: _replace_everywhere(getattr(part, field.name), part_class, values)
        for field in fields(part)
    }
    return replace(part, **(changes | values if isinstance(part, part_class) else changes))
