"""The compressed-tensors format. tests/families compares its checkpoints' logits."""

import numpy as np
import pytest
from family_models import STORED
from helpers import copy_of, edit_json, edit_tensors, read_json

import exlkit
from exlkit.checkpoint.folder import Checkpoint

SYMMETRIC = STORED / "tiny-llama-ct-w4a16"
ASYMMETRIC = STORED / "tiny-qwen2-ct-w4a16-asym-actorder"
QUERY = "model.layers.0.self_attn.q_proj"


def with_settings(source, tmp_path, *, top=(), group=(), weights=()):
    folder = copy_of(source, tmp_path)
    settings = read_json(folder / "config.json")["quantization_config"]
    (scheme,) = settings["config_groups"].values()
    scheme["weights"].update(weights)
    scheme.update(group)
    settings.update(top)
    edit_json(folder / "config.json", quantization_config=settings)
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top": {"format": "float-quantized"}}, "format 'float-quantized'"),
        ({"top": {"format": "marlin-24"}}, "format 'marlin-24'"),
        ({"top": {"kv_cache_scheme": {"num_bits": 8}}}, "kv_cache_scheme"),
        ({"top": {"transform_config": {"config_groups": {"R1": {}}}}}, "transform_config"),
        ({"top": {"sparsity_config": {"format": "sparse-24-bitmask"}}}, "sparsity_config"),
        ({"top": {"config_groups": {}}}, "config_groups"),
        ({"group": {"input_activations": {"num_bits": 8}}}, "input_activations"),
        ({"group": {"format": "nvfp4-pack-quantized"}}, "nvfp4-pack-quantized"),
        ({"weights": {"type": "float"}}, "type 'float'"),
        ({"weights": {"num_bits": 3}}, "num_bits 3"),
        ({"weights": {"strategy": "block"}}, "strategy 'block'"),
        ({"weights": {"symmetric": False}}, "has no weight_zero_point"),
    ],
)
def test_another_scheme_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(exlkit.CheckpointError, match=message):
        exlkit.inspect(with_settings(SYMMETRIC, tmp_path, **changes))


def test_a_group_size_that_contradicts_the_scales_is_not_guessed(tmp_path):
    folder = with_settings(SYMMETRIC, tmp_path, weights={"group_size": 16})
    with pytest.raises(exlkit.CheckpointError, match="no stated group_size"):
        exlkit.load(folder)


def test_the_settings_may_be_under_their_first_name(tmp_path):
    folder = copy_of(SYMMETRIC, tmp_path)
    settings = read_json(folder / "config.json")["quantization_config"]
    edit_json(folder / "config.json", quantization_config=..., compression_config=settings)
    decoded = Checkpoint(folder).weights.decode(QUERY)
    assert np.array_equal(decoded, Checkpoint(SYMMETRIC).weights.decode(QUERY))


def test_an_index_that_was_never_filled_in_means_the_plain_order(tmp_path):
    folder = copy_of(SYMMETRIC, tmp_path)
    edit_tensors(folder, lambda t: t.update({f"{QUERY}.weight_g_idx": np.full(128, -1, np.int32)}))
    decoded = Checkpoint(folder).weights.decode(QUERY)
    assert np.array_equal(decoded, Checkpoint(SYMMETRIC).weights.decode(QUERY))


def test_an_index_outside_the_groups_is_damage(tmp_path):
    folder = copy_of(ASYMMETRIC, tmp_path)
    edit_tensors(folder, lambda tensors: tensors[f"{QUERY}.weight_g_idx"].put(0, 99))
    with pytest.raises(exlkit.CheckpointError, match="weight_g_idx names a group outside"):
        exlkit.load(folder)
