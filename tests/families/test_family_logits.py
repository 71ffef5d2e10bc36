"""Every family on the CPU, against transformers."""

import numpy as np
import pytest
import reference
from families.quirks import without_each_quirk
from family_models import (
    BUILT_MODELS,
    PREFIXES,
    STORED,
    STORED_CONTEXT,
    STORED_MODELS,
    WRAPPERS,
    rename,
    stored_expected,
    wrap_text_model,
)
from helpers import copy_of, edit_tensors, random_ids, relative_error

import exlkit
from exlkit.checkpoint.folder import Checkpoint

QUANTISED_TOLERANCE = 0.015  # the activations are rounded to 8 bits
FLOAT_TOLERANCE = 0.003
IDS = random_ids(70)


def logits_of(folder, ids, **settings):
    with exlkit.load(folder, **{"context": STORED_CONTEXT} | settings) as model:
        return model.logits(ids)


@pytest.mark.parametrize("name", STORED_MODELS)
def test_a_stored_checkpoint_as_one_prompt_and_token_by_token(name):
    ids, expected = stored_expected(name)
    with exlkit.load(STORED / name, context=STORED_CONTEXT) as model:
        steps = np.concatenate([model.logits(ids[: end + 1], last=1) for end in range(len(ids))])
    whole = logits_of(STORED / name, ids)
    assert relative_error(whole, expected) < QUANTISED_TOLERANCE
    assert np.array_equal(steps, whole)


@pytest.mark.parametrize("name", STORED_MODELS)
def test_a_reply_does_not_depend_on_its_batch(name):
    prompts = [random_ids(5 + 7 * seed, seed) for seed in range(5)]
    options = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}
    settings = {"context": STORED_CONTEXT, "cache_tokens": 2048, "reuse_prefix": False}
    with exlkit.load(STORED / name, **settings) as model:
        alone = [model.generate(prompt, **options).logprobs for prompt in prompts]
        for size in range(2, 6):
            results = model.generate_many(prompts[:size], **options)
            assert [result.logprobs for result in results] == alone[:size]


def test_phi3_takes_its_short_factors_within_the_original_length():
    ids, expected = stored_expected("tiny-phi3-gptq4", "expected-short")
    with exlkit.load(STORED / "tiny-phi3-gptq4") as model:
        assert model.info.context == 32
        assert relative_error(model.logits(ids[:32]), expected[:32]) < QUANTISED_TOLERANCE


@pytest.mark.parametrize("name", BUILT_MODELS)
def test_a_built_model_matches_and_would_not_without_any_one_quirk(name, tmp_path, monkeypatch):
    expected = reference.logits(reference.build(tmp_path, **BUILT_MODELS[name]), IDS)
    assert relative_error(logits_of(tmp_path, IDS), expected) < FLOAT_TOLERANCE

    errors = {}
    for quirk, decoder in without_each_quirk(Checkpoint(tmp_path).decoder):
        monkeypatch.setattr("exlkit.checkpoint.folder.read_decoder", lambda _, d=decoder: d)
        errors[quirk] = relative_error(logits_of(tmp_path, IDS), expected)
    assert {quirk: error for quirk, error in errors.items() if error < 0.02} == {}


def name_experts_as_qwen_does(tensors):
    names = {"block_sparse_moe": "mlp", ".w1.": ".gate_proj.", ".w3.": ".up_proj."}
    for old, new in (names | {".w2.": ".down_proj."}).items():
        rename(tensors, old, new)


def split_fused_projections(tensors):
    """Split them as GPTQModel and exllamav2's converter do."""
    layouts = {
        "qkv_proj": {"q_proj": 128, "k_proj": 64, "v_proj": 64},
        "gate_up_proj": {"gate_proj": 96, "up_proj": 96},
    }
    for name in list(tensors):
        *_, module, suffix = name.split(".")
        if module not in layouts:
            continue
        values = tensors.pop(name)
        outputs_per_column = 8 if suffix == "qzeros" else 1
        start = 0
        for part, outputs in layouts[module].items():
            end = start + outputs // outputs_per_column
            piece = values if suffix == "g_idx" else values[..., start:end]
            tensors[name.replace(module, part)] = piece.copy()
            start = end


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("tiny-mixtral-gptq4", name_experts_as_qwen_does),
        ("tiny-phi3-gptq4", split_fused_projections),
    ],
)
def test_other_writers_names_give_the_same_logits(name, change, tmp_path):
    folder = copy_of(STORED / name, tmp_path)
    edit_tensors(folder, change)
    names = Checkpoint(folder).weights.tensors.entries.keys()
    assert names != Checkpoint(STORED / name).weights.tensors.entries.keys()
    assert np.array_equal(logits_of(folder, IDS), logits_of(STORED / name, IDS))


@pytest.mark.parametrize("prefixes", PREFIXES)
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_inside_one_with_images(model_type, prefixes, tmp_path):
    class_name, keywords = WRAPPERS[model_type]
    expected = reference.logits(reference.build(tmp_path, **keywords), IDS)
    text_bytes = exlkit.inspect(tmp_path).weight_bytes
    wrap_text_model(tmp_path, model_type, prefixes)
    with exlkit.load(tmp_path) as model:
        assert relative_error(model.logits(IDS), expected) < FLOAT_TOLERANCE
        assert (model.info.architecture, model.info.weight_bytes) == (class_name, text_bytes)
        assert not model.info.takes_images
        content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
        with pytest.raises(exlkit.RequestError, match=r"(?i)image"):
            model.generate([{"role": "user", "content": content}])
