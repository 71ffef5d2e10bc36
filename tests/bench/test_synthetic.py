"""The random models, and their twins for llama.cpp."""

import math

import gguf
import numpy as np
import pytest
import reference
from helpers import EXL2, ROOT, random_ids, read_json, relative_error

import exlkit
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.formats import exl2
from exlkit.families.registry import VERIFIED_FAMILIES, read_decoder
from exlkit.util.files import JsonObject
from kernels_bench.peers.gguf_twin import Twin, like_type
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model


def decoder_of(config):
    return read_decoder(JsonObject("the shape", config))


@pytest.mark.parametrize(
    ("kind", "bits"), [("gptq", 3), ("gptq", 8), ("exl2", 4), ("awq", None), ("fp16", None)]
)
def test_random_models_are_sound(kind, bits, tmp_path):
    write_random_model(tmp_path, SHAPES["tiny"], kind, bits)
    ids = random_ids(30)
    wanted = reference.logits(reference.with_decoded_weights(tmp_path), ids)
    with exlkit.load(tmp_path) as model:
        assert relative_error(model.logits(ids), wanted) < 0.015 and not model.info.warnings
    assert 2 < wanted.std() < 4


def test_random_exl2_is_mixed_as_its_converter_mixes(tmp_path):
    config = SHAPES["tiny"] | {"intermediate_size": 2048}
    write_random_model(tmp_path, config, "exl2", 4)
    bits, sizes = exl2.read_groups(
        Checkpoint(tmp_path).weights.tensors, "model.layers.0.mlp.down_proj"
    )
    assert set(bits) == {3, 4, 5, 6} and set(sizes) == {32, 64, 128}
    assert np.average(bits, weights=sizes) == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("bits", exl2.WIDTHS)
def test_every_width_is_held_at_its_own_size(bits, tmp_path):
    write_random_model(tmp_path, SHAPES["tiny"], "exl2", bits, 32)
    on_disk = sum(one.nbytes for one in Checkpoint(tmp_path).weights.linears.values())
    with exlkit.load(tmp_path) as model:
        assert model.status.weight_bytes < 1.02 * on_disk


@pytest.mark.parametrize("family", VERIFIED_FAMILIES, ids=lambda family: family.model_type)
def test_every_family_has_a_random_model_and_a_twin_of_its_size(family, tmp_path):
    config = SHAPES["tiny"] | {
        "architectures": [family.class_names[0]],
        "model_type": family.model_type,
        "head_dim": 64,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
        "num_experts": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }
    write_random_model(tmp_path, config, "gptq")
    with exlkit.load(tmp_path, context=64) as model:
        assert 0.1 < model.logits(random_ids(8)).std() < 10
        twin = Twin(decoder_of(config), "Q4_0")
        assert twin.weight_bytes == pytest.approx(model.status.weight_bytes, rel=0.08)


def test_the_shapes_have_the_sizes_in_their_names():
    for name, billions in {"gemma-3-1b": 1.0, "moe-3.5b": 3.5, "tinyllama-1.1b": 1.1}.items():
        decoder = decoder_of(SHAPES[name])
        weights = sum(linear.inputs * linear.outputs for linear in decoder.projections())
        if not decoder.tied_head:
            weights += decoder.vocab_size * decoder.hidden_size
        assert weights / 1e9 == pytest.approx(billions, abs=0.06)


@pytest.mark.parametrize("group_size", [32, 128])
def test_like_widths_are_compared(group_size):
    types = [like_type(bits + 20 / group_size) for bits in exl2.WIDTHS]
    assert sorted(types) == ["Q2_K", "Q3_K", "Q4_0", "Q5_0", "Q6_K", "Q8_0"]


@pytest.mark.parametrize("type_name", ["Q2_K", "Q3_K", "Q4_0", "Q5_0", "Q6_K", "Q8_0", "F16"])
def test_a_twin_has_the_shapes_and_sane_weights(type_name, tmp_path):
    twin = Twin(Checkpoint(EXL2).decoder, type_name)
    twin.write(tmp_path / "twin.gguf")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "twin.gguf").tensors}
    assert tensors["blk.1.ffn_up.weight"].tensor_type.name == type_name
    for name, shape, output_std in [
        ("blk.1.ffn_up.weight", (448, 256), 0.5),
        ("blk.1.ffn_down.weight", (256, 448), 0.5),
        ("output.weight", (503, 256), 3),
    ]:
        values = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
        assert values.shape == shape
        assert values.std() == pytest.approx(output_std / math.sqrt(shape[1]), rel=0.1)
    del tensors["token_embd.weight"]
    assert twin.weight_bytes == sum(tensor.n_bytes for tensor in tensors.values())


@pytest.mark.parametrize(
    ("shape", "type_name", "layer_types"),
    [
        ("tinyllama-1.1b", "Q2_K", "Q2_K"),
        ("moe-3.5b", "Q4_0", "Q4_0"),
        # Only its down projections have rows of a multiple of 256.
        ("smollm2-135m", "Q2_K", "Q4_0+Q2_K"),
        ("smollm2-135m", "Q6_K", "Q8_0+Q6_K"),
    ],
)
def test_a_twin_is_named_for_the_types_that_it_has(shape, type_name, layer_types):
    assert Twin(decoder_of(SHAPES[shape]), type_name).layer_types == layer_types


def test_a_twin_may_not_attend_beyond_the_models_window():
    Twin(decoder_of(SHAPES["gemma-3-1b"]), "Q4_0").check_context(4096)
    gemma2 = decoder_of(read_json(ROOT / "tests/data/families/tiny-gemma2-gptq4/config.json"))
    with pytest.raises(exlkit.ExlkitError, match="sliding window"):
        Twin(gemma2, "Q4_0").check_context(4096)
