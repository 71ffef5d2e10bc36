"""Logits against the quantisers' expected values, and against transformers."""

import numpy as np
import pytest
import reference
import torch
from helpers import (
    CHECKPOINTS,
    GPTQ,
    MODEL_NAMES,
    backend_of,
    case_name,
    cases,
    copy_of,
    edit_json,
    edit_tensors,
    expected,
    random_ids,
    relative_error,
)
from safetensors.numpy import load_file, save_file
from splits import split_in_two

import exlkit
from exlkit.cli.main import main
from exlkit.quantize.rounding import round_to_exl2, round_to_gptq

IDS = random_ids(300)  # more than a page, and more than one call's logits
FAMILIES = {
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "qwen3": {"model_type": "qwen3", "head_dim": 64},
    "qwen3, narrow heads": {"model_type": "qwen3", "head_dim": 48},
    "biases, tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "odd MLP and vocabulary": {"intermediate_size": 96, "vocab_size": 517},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
}


def build(folder, **config):
    sizes = {"max_position_embeddings": 512, "initializer_range": 0.06}
    return reference.build(folder, **sizes | config)


def check_against(wanted_model, model):
    """The whole prompt at once, and then token by token from the cache."""
    assert relative_error(model.logits(IDS), reference.logits(wanted_model, IDS)) < 0.015
    tokens = model.generate(IDS[:250], temperature=0, max_tokens=10, ignore_eos=True).token_ids
    scores = reference.logits(wanted_model, IDS[:250] + tokens)[249:-1, :512]
    assert (scores.max(axis=1) - scores[np.arange(10), tokens]).max() < 0.05


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_checkpoint_on_one_gpu(name, load):
    ids, wanted = expected(name)
    with load(CHECKPOINTS / name) as model:
        assert [share.device for share in model.info.gpu_plan] == [0]
        assert relative_error(model.logits(ids), wanted) < 0.015


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_checkpoint_on_two_gpus(name, load, two_gpus):
    ids, wanted = expected(name)
    with load(CHECKPOINTS / name, gpu_split=split_in_two(CHECKPOINTS / name)) as model:
        assert backend_of(model)._model.cache_map == {0: "cuda:0", 1: "cuda:1"}
        assert relative_error(model.logits(ids), wanted) < 0.015


@pytest.mark.parametrize("kind", ["float", "gptq", "exl2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, kind, load, tmp_path):
    folder = tmp_path / "float"
    wanted = build(folder, **FAMILIES[family])
    if kind != "float":
        folder = tmp_path / kind
        assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), "--format", kind]) == 0
        wanted = reference.with_decoded_weights(folder)
    split = split_in_two(folder, context=512) if torch.cuda.device_count() > 1 else "auto"
    with load(folder, context=512, gpu_split=split) as model:
        check_against(wanted, model)


@pytest.mark.parametrize(
    "config",
    [{"dtype": torch.bfloat16}, {"hidden_size": 72, "intermediate_size": 77, "head_dim": 24}],
    ids=["bfloat16", "odd sizes"],
)
def test_other_floats(config, load, tmp_path):
    wanted = build(tmp_path, **config)
    with load(tmp_path) as model:
        check_against(wanted, model)


def quantize_in_place(folder, round_to, bits, group_size):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        stored = round_to(tensors.pop(name).astype(np.float32), bits, group_size)
        tensors |= {name.replace("weight", suffix): values for suffix, values in stored.items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(("size", "as_floats"), [(16, True), (96, True), (128, False)])
def test_group_sizes_that_the_kernel_would_guess_wrongly(size, as_floats, load, tmp_path, caplog):
    build(tmp_path, hidden_size=384, intermediate_size=384)
    quantize_in_place(tmp_path, round_to_gptq, 4, size)
    with load(tmp_path) as model:
        check_against(reference.with_decoded_weights(tmp_path), model)
    assert ("4 of 5 blocks run as FP16" in caplog.text) == as_floats


def test_exl2_mlp_biases_under_a_permutation(load, tmp_path):
    build(tmp_path, mlp_bias=True)
    quantize_in_place(tmp_path, round_to_exl2, 6, 64)
    shuffle = np.random.default_rng(0).shuffle
    edit_tensors(tmp_path, lambda all: [shuffle(v) for k, v in all.items() if "invperm" in k])
    with load(tmp_path) as model:
        check_against(reference.with_decoded_weights(tmp_path), model)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mixtral", "num_local_experts": 2, "sliding_window": 9},
        {"model_type": "gemma", "head_dim": 32},
        {
            "model_type": "gemma2",
            "head_dim": 32,
            "sliding_window": 9,
            "attn_logit_softcapping": 2.0,
        },
        {"model_type": "phi3", "pad_token_id": 0, "partial_rotary_factor": 0.5},
    ],
    ids=lambda config: config["model_type"],
)
def test_other_architectures_load_with_a_notice(config, load, tmp_path, caplog):
    wanted = build(tmp_path, **config)
    with load(tmp_path) as model:
        check_against(wanted, model)
    assert "has not verified" in caplog.text


def test_fused_gptq_linears(load, tmp_path):
    wanted = build(tmp_path, model_type="phi3", pad_token_id=0)
    quantize_in_place(tmp_path, round_to_gptq, 8, 32)
    with load(tmp_path) as model:
        assert relative_error(model.logits(IDS), reference.logits(wanted, IDS)) < 0.03


def test_what_exllamav2_would_take_for_llama_is_refused(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "config.json", architectures=["Olmo2ForCausalLM"], model_type="olmo2")
    with pytest.raises(exlkit.ExlkitError, match="Olmo2ForCausalLM"):
        exlkit.load(folder, backend="exllamav2")


@pytest.mark.parametrize("case", cases("rope"), ids=case_name)
def test_rope_in_the_tables_that_it_uses(case, load, tmp_path):
    config, length = case["config"], case["seq_len"]
    dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    build(tmp_path, head_dim=dim, num_attention_heads=2, num_key_value_heads=1)
    shape = ("model_type", "hidden_size", "num_attention_heads")
    rope = {key: value for key, value in config.items() if key not in shape}
    edit_json(tmp_path / "config.json", **{"rope_parameters": ...} | rope)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}

    split = split_in_two(tmp_path, context=length) if torch.cuda.device_count() > 1 else "auto"
    with load(tmp_path, context=length, gpu_split=split) as model:
        model.logits([1, 2])
        contexts = [one for one in backend_of(model)._model.device_context if one]
        tables = [
            (one.sin[0][0, 0].cpu().numpy(), one.cos[0][0, 0].cpu().numpy()) for one in contexts
        ]
        del contexts
    positions = np.unique(np.geomspace(1, length, 50).astype(int) - 1)
    angles = np.outer(positions, np.tile(case["inv_freq"], 2))
    assert len(tables) == min(2, torch.cuda.device_count())
    for pair in tables:
        for table, wave in zip(pair, (np.sin, np.cos), strict=True):
            error = np.abs(table[positions] - case["attention_factor"] * wave(angles))
            assert (error < 6e-4 + 3e-7 * angles).all()  # FP16, and the case's own float32
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
