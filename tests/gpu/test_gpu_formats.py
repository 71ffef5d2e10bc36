"""Every format of weights on the GPUs, against the quantisers' values and against transformers."""

import numpy as np
import pytest
import reference
import torch
from checks import FIVE_PAGES, assert_right_every_way, build, quantize, spread
from helpers import (
    CHECKPOINTS,
    MODEL_NAMES,
    edit_tensors,
    expected,
    random_ids,
    relative_error,
)
from one_linear import bare_gpu, on_gpu

import exlkit
from exlkit.backends.exllama.formats import device_bytes
from exlkit.checkpoint.formats import awq
from exlkit.cli.main import main

IDS = random_ids(40)
QUICK = ("tiny-llama-exl2", "tiny-llama-gptq4-actorder", "tiny-qwen2-awq4", "tiny-qwen2-gptq8")


def check(load, folder, expected_model, **settings):
    with load(folder, **FIVE_PAGES | settings) as model:
        assert_right_every_way(model, IDS, reference.logits(expected_model, IDS))
        return model.info


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in MODEL_NAMES],
)
def test_a_checkpoint_over_two_gpus(name, load):
    folder = CHECKPOINTS / name
    with load(folder, **spread(folder, **FIVE_PAGES)) as model:
        assert len(model.info.gpu_plan) == min(2, torch.cuda.device_count())
        assert_right_every_way(model, *expected(name))


@pytest.mark.parametrize("kind", ["float", "gptq", "exl2"])
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "qwen3", "head_dim": 64},
        {"model_type": "qwen3", "head_dim": 48},
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"intermediate_size": 96, "vocab_size": 517},
    ],
    ids=["head norms", "narrow head norms", "biases, tied", "odd MLP and vocabulary"],
)
def test_what_quantize_writes(config, kind, load, tmp_path):
    folder = tmp_path / "float"
    expected_model = build(folder, **config)
    if kind != "float":
        folder = tmp_path / kind
        assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), "--format", kind]) == 0
        expected_model = reference.with_decoded_weights(folder)
    check(load, folder, expected_model)


@pytest.mark.parametrize(
    "config",
    [{"dtype": torch.bfloat16}, {"hidden_size": 72, "intermediate_size": 77, "head_dim": 24}],
    ids=["bfloat16", "odd sizes"],
)
def test_other_floats(config, load, tmp_path):
    check(load, tmp_path, build(tmp_path, **config))


def test_a_weight_beyond_fp16_is_refused(tmp_path):
    build(tmp_path, dtype=torch.float32)
    edit_tensors(tmp_path, lambda tensors: tensors["model.norm.weight"].fill(1e5))
    with pytest.raises(exlkit.CheckpointError, match=r"model\.norm .* beyond 65504"):
        exlkit.load(tmp_path, backend="exllamav2")


@pytest.mark.parametrize(("size", "is_widened"), [(16, True), (96, False), (128, False)])
def test_group_sizes_that_the_kernel_would_guess_wrongly(size, is_widened, load, tmp_path, caplog):
    build(tmp_path, hidden_size=192, intermediate_size=384)
    check(load, tmp_path, quantize(tmp_path, group_size=size, zeros="any", act_order=True))
    assert ("14 of the quantised linears will run as FP16" in caplog.text) == is_widened


def test_groups_of_unequal_sizes_run_as_fp16_with_a_warning(load, tmp_path, caplog):
    build(tmp_path)
    quantize(tmp_path)
    name = "model.layers.1.mlp.up_proj"
    edit_tensors(tmp_path, lambda tensors: tensors[f"{name}.g_idx"][:5].fill(1))
    check(load, tmp_path, reference.with_decoded_weights(tmp_path))
    assert f"{name} has irregular groups" in caplog.text


def test_exl2_mlp_biases_under_a_permutation(load, tmp_path):
    build(tmp_path / "float", mlp_bias=True)
    folder = tmp_path / "exl2"
    assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), "--format", "exl2"]) == 0

    def shuffle_inputs(tensors):
        for name in [name for name in tensors if name.endswith("q_invperm")]:
            np.random.default_rng(0).shuffle(tensors[name])

    edit_tensors(folder, shuffle_inputs)
    check(load, folder, reference.with_decoded_weights(folder))


EIGHT_BITS = {
    "symmetric": {"group_size": 128},
    "fitted zero points, act-order": {"zeros": "fitted", "act_order": True},
    "any zero points": {"zeros": "any", "group_size": 64},
    "one group": {"group_size": 4096, "zeros": "fitted"},
    "a short last group": {"group_size": 256, "act_order": True},
}


@pytest.mark.parametrize("name", EIGHT_BITS)
def test_eight_bits_stay_eight_bits(name, load, tmp_path, caplog):
    build(tmp_path, hidden_size=256, intermediate_size=384, initializer_range=0.04)
    check(load, tmp_path, quantize(tmp_path, 8, also=["lm_head"], **EIGHT_BITS[name]))
    assert "FP16" not in caplog.text


@pytest.mark.quick
@pytest.mark.parametrize("group_size", [32, 128, 4096])
def test_a_wide_eight_bit_linear_is_accurate_and_no_larger_than_its_file(
    group_size, real_kernels, tmp_path
):
    """Positive inputs are the worst case, since the two halves' offsets then add up."""
    from exlkit.checkpoint.folder import Checkpoint

    build(tmp_path, hidden_size=256, intermediate_size=4096, num_hidden_layers=1)
    quantize(tmp_path, 8, group_size)
    weights, name = Checkpoint(tmp_path).weights, "model.layers.0.mlp.down_proj"
    multiply, held = on_gpu(weights, name)
    rows = np.abs(np.random.default_rng(0).normal(size=(33, 4096))).astype(np.float16)
    by_kernel, by_cublas = multiply(rows[:2], rows)
    exact = rows.astype(np.float32) @ weights.decode(name).T
    print(relative_error(by_kernel, exact[:2]), relative_error(by_cublas, exact))
    assert relative_error(by_kernel, exact[:2]) < 0.01 and relative_error(by_cublas, exact) < 0.01
    stored = weights.linears[name]
    assert held <= device_bytes(stored, stored.outputs) < 1.1 * stored.nbytes


@pytest.mark.parametrize(
    "name", ["gptq2", "gptq3", "gptq3-old", "gptq4-zero0", "gptq4-actorder", "autoawq", "gptq8"]
)
def test_repacking_is_exact(name, monkeypatch):
    from exlkit.backends.exllama import repack
    from exlkit.checkpoint.folder import Checkpoint

    monkeypatch.setattr(repack, "MAX_REPACKED_CODES", 5000)  # so that it takes several strips
    family = "qwen2" if name == "gptq8" else "llama"
    weights = Checkpoint(CHECKPOINTS / f"tiny-{family}-{name}").weights
    shifts = 4 * np.arange(8)
    for module in list(weights.linears)[:7]:
        exact = weights.decode(module).T[:, 32:]
        source = repack.read_source(weights, module)
        packed = repack.repack(source, slice(32, 32 + exact.shape[1]), bare_gpu())
        words, zeros = packed.words.cpu().numpy(), packed.zeros.cpu().numpy()
        codes = (words[:, None] >> shifts[:, None] & 15).reshape(len(packed.inputs), -1)
        zeros = (zeros[:, :, None] >> shifts & 15).reshape(len(zeros), -1) + 1
        group = np.arange(len(codes)) // source.kernel_group_size
        summed = np.zeros(exact.shape)
        np.add.at(
            summed, packed.inputs, (codes - zeros[group]) * packed.scales.cpu().numpy()[group]
        )
        assert np.array_equal(summed, exact)


def test_awq_is_not_transposed_on_the_host(load, monkeypatch):
    monkeypatch.delattr(awq, "_pack_along_inputs")
    ids, logits = expected("tiny-llama-autoawq")
    with load(CHECKPOINTS / "tiny-llama-autoawq") as model:
        assert relative_error(model.logits(ids), logits) < 0.01
