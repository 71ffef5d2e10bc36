"""What the quantised checkpoints leave out, against transformers. Float weights allow 0.003."""

import numpy as np
import pytest
import reference
import torch
from helpers import edit_json, random_ids, relative_error

import exlkit

IDS = random_ids(150)  # more than two cache pages, and several prefill chunks

VARIANTS = {
    "float16": {},
    "bfloat16": {"dtype": torch.bfloat16},
    "float32": {"dtype": torch.float32},
    "shards": {"shard_size": "100KB"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one kv head each": {"num_key_value_heads": 4},
    "one kv head in all": {"num_key_value_heads": 1},
    "odd sizes": {"hidden_size": 60, "intermediate_size": 77, "head_dim": 10, "vocab_size": 517},
    "mistral, window 7": {"model_type": "mistral", "sliding_window": 7},
    "mistral, window 70": {"model_type": "mistral", "sliding_window": 70},
    "mistral, no window": {"model_type": "mistral", "sliding_window": None, "head_dim": 64},
    "qwen2, window off": {"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 0},
    "qwen2, window in layer 1": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 48},
}

LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": np.linspace(1, 1.5, 16).tolist(),
    "long_factor": np.linspace(1, 6, 16).tolist(),
}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "proportional": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
}


def error_against(model, folder, ids=IDS, **settings):
    with exlkit.load(folder, **settings) as loaded:
        return relative_error(loaded.logits(ids), reference.logits(model, ids))


@pytest.mark.parametrize("name", VARIANTS)
def test_architecture(name, tmp_path):
    model = reference.build(tmp_path, **VARIANTS[name])
    assert error_against(model, tmp_path) < 0.003


@pytest.mark.parametrize("kind", ROPES)
def test_rope_in_the_file(kind, tmp_path):
    model = reference.build(tmp_path, rope_parameters={"rope_theta": 5000.0} | ROPES[kind])
    assert error_against(model, tmp_path) < 0.003
    edit_json(tmp_path / "config.json", rope_parameters=..., rope_theta=5000.0)
    assert error_against(model, tmp_path) > 0.05
    edit_json(tmp_path / "config.json", rope_scaling=ROPES[kind])
    assert error_against(model, tmp_path) < 0.003


@pytest.mark.parametrize(
    ("rope", "length"), [({"rope_type": "dynamic", "factor": 4.0}, 64), (LONGROPE, 256)]
)
def test_length_dependent_rope_is_fixed_by_the_context(rope, length, tmp_path):
    model = reference.build(tmp_path, rope_parameters=dict(rope), max_position_embeddings=length)
    assert exlkit.inspect(tmp_path).context == 64
    assert error_against(model, tmp_path, IDS[:64]) < 0.003
    assert error_against(model, tmp_path, context=len(IDS)) < 0.003


def test_partial_rotary(tmp_path, monkeypatch):
    """transformers' Llama rotates whole heads, so Phi-3's partial rotation is lent to it."""
    from transformers.models.llama import modeling_llama
    from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", apply_rotary_pos_emb)
    rope = {"rope_type": "linear", "factor": 1.0, "partial_rotary_factor": 0.5}
    model = reference.build(tmp_path, rope_parameters=rope)
    edit_json(tmp_path / "config.json", rope_parameters=..., partial_rotary_factor=0.5)
    assert error_against(model, tmp_path) < 0.003


ALPHA_THETA = 10000.0 * 3 ** (32 / 30)
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("in_file", "override", "equivalent"),
    [
        ({}, {"rope_scale": 2}, {"rope_type": "linear", "factor": 2.0}),
        ({}, {"rope_yarn": 2}, YARN),
        ({}, {"rope_alpha": 3}, {"rope_type": "default", "rope_theta": ALPHA_THETA}),
        ({}, {"rope_yarn": 2, "rope_alpha": 3}, YARN | {"rope_theta": ALPHA_THETA}),
        (ROPES["linear"], {"rope_scale": 1}, {"rope_type": "default"}),
        (ROPES["linear"], {"rope_alpha": 3}, ROPES["linear"] | {"rope_theta": ALPHA_THETA}),
        (ROPES["yarn"], {"rope_scale": 3}, {"rope_type": "linear", "factor": 3.0}),
        (ROPES["llama3"], {"rope_yarn": 4}, ROPES["yarn"]),
    ],
)
def test_rope_override(in_file, override, equivalent, tmp_path):
    model = reference.build(tmp_path, rope_parameters={"rope_theta": 10000.0} | equivalent)
    edit_json(tmp_path / "config.json", rope_parameters=in_file)
    assert error_against(model, tmp_path) > 0.05
    assert error_against(model, tmp_path, context=200, **override) < 0.003


@pytest.mark.parametrize("name", ["float16", "mistral, window 7", "qwen3"])
def test_greedy_decoding_matches_transformers(name, tmp_path):
    model = reference.build(tmp_path, **VARIANTS[name])
    with exlkit.load(tmp_path) as loaded:
        tokens = loaded.generate(IDS[:50], temperature=0, max_tokens=40, ignore_eos=True).token_ids
    scores = reference.logits(model, IDS[:50] + tokens)[49:-1]
    assert (scores.max(axis=1) - scores[np.arange(40), tokens]).max() < 0.01  # ties aside


def test_rows_of_the_head_beyond_the_tokenizer_are_never_sampled(tmp_path):
    reference.build(tmp_path, vocab_size=1024)
    with exlkit.load(tmp_path) as loaded:
        assert loaded.logits([5, 6]).shape == (2, 1024)
        result = loaded.generate([5], temperature=5, top_p=1, max_tokens=200, ignore_eos=True)
    assert len(result.token_ids) == 200 and max(result.token_ids) < 512
