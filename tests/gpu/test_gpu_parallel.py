"""Tensor parallelism over two GPUs."""

import numpy as np
import pytest
import reference
from checks import FIVE_PAGES, GREEDY, assert_greedy, assert_right_every_way, build, quantize
from family_models import BUILT_MODELS, STORED, stored_expected
from helpers import CHECKPOINTS, GPTQ, edit_json, edit_tensors, expected, random_ids, read_json

from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model

pytestmark = pytest.mark.usefixtures("two_gpus", "real_kernels")
IDS = random_ids(40)
PARALLEL = {"tensor_parallel": True, "gpu_split": [2, 2], **FIVE_PAGES}
# Three KV heads and an odd vocabulary, so that the GPUs' parts differ.
UNEVEN = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
UNEVEN |= {"intermediate_size": 384, "vocab_size": 544, "model_type": "qwen2"}
quick = pytest.mark.quick


def check(load, folder, ids, logits, tolerance=0.01, adapter=None, **settings):
    with load(folder, **PARALLEL | settings) as model:
        assert "tensor parallel" in model.backend
        assert_right_every_way(model, ids, logits, tolerance, adapter=adapter)


@pytest.mark.parametrize("attention", ["flash-attn", "torch paged attention"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("tiny-llama-exl2", marks=quick),
        pytest.param("tiny-llama-gptq4-actorder", marks=quick),
        "tiny-llama-gptq3",
        "tiny-qwen2-awq4",
        "tiny-qwen2-gptq8",
    ],
)
def test_each_format(name, attention, load, use_attention):
    use_attention(attention)
    check(load, CHECKPOINTS / name, *expected(name))


@pytest.mark.parametrize("name", ["gemma3", "cohere", "granite", "phi3", "starcoder2"])
def test_other_families(name, load, use_attention, tmp_path):
    use_attention("flash-attn")
    reference.build(tmp_path, **BUILT_MODELS[name])
    check(load, tmp_path, IDS, reference.logits(quantize(tmp_path), IDS))


def test_compressed_tensors(load):
    check(load, STORED / "tiny-llama-ct-w4a16", *stored_expected("tiny-llama-ct-w4a16"))


def test_compressed_tensors_in_eight_bits(load, use_attention, tmp_path):
    """The stored checkpoint of this kind has one KV head, which cannot be divided."""

    def transpose(tensors):
        for module in [name.removesuffix(".qweight") for name in tensors if "qweight" in name]:
            words = tensors.pop(f"{module}.qweight").T
            tensors[f"{module}.weight_packed"] = words.copy()
            tensors[f"{module}.weight_scale"] = tensors.pop(f"{module}.scales").T.copy()
            tensors[f"{module}.weight_shape"] = np.array(words.shape) * (1, 4)
            del tensors[f"{module}.qzeros"], tensors[f"{module}.g_idx"]

    use_attention("flash-attn")
    build(tmp_path)
    logits = reference.logits(quantize(tmp_path, 8), IDS)
    edit_tensors(tmp_path, transpose)
    layout = read_json(STORED / "tiny-llama-ct-w4a16/config.json")["quantization_config"]
    for group in layout["config_groups"].values():
        group["weights"] |= {"num_bits": 8, "group_size": 32}
    edit_json(tmp_path / "config.json", quantization_config=layout)
    check(load, tmp_path, IDS, logits)


@pytest.mark.parametrize("head", [[], ["lm_head"]], ids=["float head", "quantised head"])
@pytest.mark.parametrize("bits", [4, 8])
def test_unequal_parts(bits, head, load, use_attention, tmp_path):
    use_attention("flash-attn")
    build(tmp_path, **UNEVEN)
    expected_model = quantize(tmp_path, bits, zeros="fitted", act_order=True, also=head)
    check(load, tmp_path, IDS, reference.logits(expected_model, IDS))


def test_exl2_with_a_padded_head_and_a_quantised_cache(load, use_attention, tmp_path):
    use_attention("flash-attn")
    write_random_model(tmp_path, SHAPES["tiny"] | {"vocab_size": 1300}, "exl2")
    logits = reference.logits(reference.with_decoded_weights(tmp_path), IDS)
    check(load, tmp_path, IDS, logits, tolerance=0.015, cache_bits=8)


def test_an_adapter(load, use_attention):
    use_attention("flash-attn")
    name = "tiny-llama-lora-rslora-patterns"
    check(load, GPTQ, *stored_expected(name), adapter="default", lora=STORED / name)


@quick
@pytest.mark.parametrize(("version", "is_fused"), [("2.6.1", True), ("2.5.9.post1", False)])
def test_decode_is_fused_only_where_flash_attn_takes_its_call(
    version, is_fused, load, use_attention, pretend, monkeypatch
):
    use_attention("flash-attn")
    monkeypatch.setattr(pretend.flash, "__version__", version)
    with load(GPTQ, **PARALLEL) as model:
        pretend.devices.calls.clear()
        results = model.generate_many([IDS, IDS[5:9]], max_tokens=4, **GREEDY)
        assert bool(pretend.devices.calls["tp_attn_forward_paged_"]) == is_fused
        for result in results:
            assert_greedy(model, result)


def test_gpus_that_cannot_copy_to_each_other_go_through_the_host(load, pretend, monkeypatch):
    move = pretend.devices._move

    def move_nothing_between_gpus(tensor, *arguments):
        moved = move(tensor, *arguments)
        places = {pretend.devices.device_of(tensor), pretend.devices.device_of(moved)}
        return moved.fill_(np.nan) if places == {0, 1} else moved

    monkeypatch.setattr(pretend.devices, "_move", move_nothing_between_gpus)
    monkeypatch.setattr("exllamav2.compat.tested_peer_copy", None)
    check(load, GPTQ, *expected(GPTQ.name))


def test_it_splits_by_layer_where_it_must_and_says_why(load, caplog):
    with load(STORED / "tiny-mixtral-gptq4", tensor_parallel=True) as model:
        assert "tensor parallel" not in model.backend
    assert "by layer, not by tensor_parallel: it does not divide a mixture" in caplog.text
