"""Checkpoints written by exllamav2, GPTQModel, AutoGPTQ and AutoAWQ."""

import numpy as np
import pytest
import reference
from helpers import (
    CHECKPOINTS,
    EXL2,
    GPTQ,
    MODEL_NAMES,
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    read_json,
    relative_error,
    write_json,
)
from safetensors.numpy import load_file, save_file

import exlkit
from exlkit.backends.cpu import _native
from exlkit.checkpoint.formats import exl2
from exlkit.checkpoint.formats.reader import StoredLinear
from exlkit.checkpoint.formats.settings import QuantSettings
from exlkit.checkpoint.tensors import Tensors

LAYERS = Tensors([CHECKPOINTS / "exl2-layers.safetensors"])
LAYER_NAMES = [name.removesuffix(".expected") for name in LAYERS.entries if "expected" in name]


def error_of(folder, name=None, **settings):
    ids, wanted = expected(name or folder.name)
    with exlkit.load(folder, **settings) as model:
        found = model.logits(ids)
    assert found.dtype == np.float32
    return relative_error(found, wanted)


def test_all_the_data_is_here():
    assert (len(MODEL_NAMES), len(LAYER_NAMES)) == (13, 11)


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_logits(name, isa, monkeypatch):
    monkeypatch.setenv("EXLKIT_ISA", isa)
    assert error_of(CHECKPOINTS / name) < 0.015


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_decoded_weights_through_transformers(name):
    ids, wanted = expected(name)
    found = reference.logits(reference.with_decoded_weights(CHECKPOINTS / name), ids)
    assert np.abs(found - wanted).max() < 1e-4


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_sound_checkpoints_raise_no_warning(name):
    assert exlkit.inspect(CHECKPOINTS / name).warnings == []


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_exl2_layers_decode_exactly(name):
    wanted = LAYERS.read(f"{name}.expected")
    linear = StoredLinear(LAYERS, QuantSettings(), name, *wanted.shape)
    exl2.check(linear)
    assert np.array_equal(exl2.read(linear).decode(), wanted)


def test_the_head_can_stay_in_floats():
    with exlkit.load(GPTQ) as rounded, exlkit.load(GPTQ, quantize_head=False) as kept:
        assert "head rounded" in rounded.backend and "head" not in kept.backend
    assert error_of(GPTQ, quantize_head=False) < error_of(GPTQ)


@pytest.mark.parametrize("source", [GPTQ, EXL2])
def test_shards_that_split_a_linear(source, tmp_path):
    folder = copy_of(source, tmp_path)
    (path,) = folder.glob("*.safetensors")
    tensors = load_file(path)
    file_of = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(file_of.values()):
        save_file({name: tensors[name] for name in tensors if file_of[name] == file}, folder / file)
    if source == EXL2:  # its converter leaves the float model's index behind
        file_of = dict.fromkeys(file_of, "model-00001-of-00002.safetensors")
        path.unlink()
    write_json(folder / "model.safetensors.index.json", {"weight_map": file_of})
    assert error_of(folder) == error_of(source)


@pytest.mark.parametrize(
    "name", ["tiny-llama-autogptq", "tiny-llama-autoawq", "tiny-llama-exl2", "tiny-llama-gptq2"]
)
def test_no_settings_anywhere(name, tmp_path):
    folder = copy_of(CHECKPOINTS / name, tmp_path)
    for path in folder.glob("quant*.json"):
        path.unlink()
    edit_json(folder / "config.json", quantization_config=...)
    assert error_of(folder) == error_of(CHECKPOINTS / name)


def drop_g_idx(tensors):
    for name in [name for name in tensors if name.endswith("g_idx")]:
        del tensors[name]


@pytest.mark.parametrize("name", ["tiny-llama-gptq2", "tiny-llama-gptq4-v2"])
def test_no_g_idx(name, tmp_path):
    folder = copy_of(CHECKPOINTS / name, tmp_path)
    edit_tensors(folder, drop_g_idx)
    assert error_of(folder) == error_of(CHECKPOINTS / name)


def test_act_order_without_g_idx_is_refused(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, drop_g_idx)
    with pytest.raises(exlkit.ExlkitError, match=r"desc_act.*no g_idx"):
        exlkit.load(folder)


def test_v2_named_in_quantize_config_alone(tmp_path):
    folder = copy_of(CHECKPOINTS / "tiny-llama-gptq4-v2", tmp_path)
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "bits": 4})
    assert error_of(folder) < 0.015


def test_a_mislabelled_symmetric_file_is_warned_about(tmp_path):
    folder = copy_of(CHECKPOINTS / "tiny-llama-autogptq", tmp_path)
    edit_json(folder / "quantize_config.json", checkpoint_format="gptq_v2")
    assert '"checkpoint_format": "gptq"' in exlkit.inspect(folder).warnings[0]


def test_zero_points_of_0_from_an_unknown_writer_are_warned_about(tmp_path):
    folder = copy_of(CHECKPOINTS / "tiny-llama-gptq4-zero0", tmp_path)
    edit_json(folder / "config.json", quantization_config=...)
    edit_json(folder / "quantize_config.json", meta=...)
    assert "zero points of 0" in exlkit.inspect(folder).warnings[0]


def test_bfloat16_scales_and_tables(tmp_path):
    from safetensors import torch as safetensors_torch

    folder = copy_of(GPTQ, tmp_path)
    tensors = safetensors_torch.load_file(GPTQ / "model.safetensors")
    tensors = {k: v.bfloat16() if v.is_floating_point() else v for k, v in tensors.items()}
    safetensors_torch.save_file(tensors, folder / "model.safetensors")
    assert error_of(folder) < 0.015


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_gptq_head(tied, tmp_path):
    """Packed here, value by value, with none of exlkit's code."""
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(0, 16, (128, 512)), rng.integers(5, 11, (4, 512))
    scales = rng.uniform(0.01, 0.02, (4, 512)).astype(np.float16)
    groups = rng.permutation(128) // 32

    def packed(values):
        return sum(values[i::8].astype(np.uint32) << 4 * i for i in range(8)).view(np.int32)

    def replace_head(tensors):
        del tensors["lm_head.weight"]
        tensors["lm_head.qweight"] = packed(codes)
        tensors["lm_head.qzeros"] = np.ascontiguousarray(packed(zeros.T - 1).T)
        tensors["lm_head.scales"] = scales
        tensors["lm_head.g_idx"] = groups.astype(np.int32)

    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, replace_head)
    settings = read_json(folder / "config.json")["quantization_config"] | {"lm_head": True}
    edit_json(folder / "config.json", quantization_config=settings, tie_word_embeddings=tied)
    model = reference.with_decoded_weights(GPTQ)
    head = (codes - zeros[groups]) * scales[groups].astype(np.float32)
    model.lm_head.weight.data = reference.torch.tensor(head.T).float()

    ids, _ = expected(GPTQ.name)
    with exlkit.load(folder) as loaded:
        assert relative_error(loaded.logits(ids), reference.logits(model, ids)) < 0.015
