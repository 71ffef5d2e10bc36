"""Every family on the GPUs, against transformers."""

import math

import numpy as np
import pytest
import reference
import torch
from checks import (
    FIVE_PAGES,
    GRAPH_AFTER,
    assert_right_every_way,
    build,
    quantize,
    spread,
)
from family_models import (
    BUILT_MODELS,
    PREFIXES,
    STORED,
    STORED_MODELS,
    WRAPPERS,
    rename,
    stored_expected,
    wrap_text_model,
)
from helpers import (
    EXL2,
    GPTQ,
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

import exlkit
from exlkit.backends.protocol import Span
from exlkit.cli.main import main

IDS = random_ids(40)
quick = pytest.mark.quick


def ids_without_router_ties(model):
    """Return 40 random ids on which rounding to FP16 cannot change the choice of any expert."""
    top_k = getattr(model.config, "num_experts_per_tok", None)
    if top_k is None:
        return IDS
    ids = []
    for token in random_ids(1000):
        outputs = model(torch.tensor([[*ids, token]]), output_router_logits=True)
        best = [logits[-1].topk(top_k + 1).values for logits in outputs.router_logits]
        if all(scores[-2] - scores[-1] > 0.02 for scores in best):
            ids.append(token)
        if len(ids) == len(IDS):
            return ids
    raise AssertionError("the router ties too often")


@quick
@pytest.mark.parametrize("name", STORED_MODELS)
def test_a_stored_checkpoint(name, load, real_kernels, caplog):
    with load(STORED / name, **spread(STORED / name, **FIVE_PAGES)) as model:
        assert_right_every_way(model, *stored_expected(name))
    assert "FP16" not in caplog.text


@pytest.mark.parametrize("kind", ["float", "gptq"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[quick] * (name in ("cohere2", "starcoder2", "granite")))
        for name in BUILT_MODELS
    ],
)
def test_a_built_model(name, kind, load, real_kernels, tmp_path):
    """Floats run one operation at a time, and GPTQ runs in exllamav2's fused blocks."""
    expected_model = reference.build(tmp_path, **BUILT_MODELS[name])
    if kind == "gptq":
        expected_model = quantize(tmp_path, zeros="fitted")
    ids = ids_without_router_ties(expected_model)
    with load(tmp_path, **FIVE_PAGES) as model:
        assert_right_every_way(model, ids, reference.logits(expected_model, ids))


@pytest.mark.parametrize("name", ["gemma2", "cohere", "granite", "starcoder2", "mixtral"])
def test_a_built_model_in_exl2(name, load, real_kernels, tmp_path):
    reference.build(tmp_path / "float", **BUILT_MODELS[name])
    folder = tmp_path / "exl2"
    assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), "--format", "exl2"]) == 0
    with exlkit.load(folder, backend="cpu", quantize_head=False) as on_cpu:
        expected_logits = on_cpu.logits(IDS)
    with load(folder, **FIVE_PAGES) as model:
        found = np.concatenate([model.logits(IDS[:3]), model.logits(IDS)[3:]])
    errors = list(map(relative_error, found, expected_logits))
    assert np.median(errors) < 0.025  # the CPU rounds its activations to 8 bits


@quick
@pytest.mark.parametrize("also", [[], ["mlp.gate"]], ids=["float router", "quantised router"])
def test_128_experts_in_passes_of_a_few_rows(also, load, real_kernels, tmp_path):
    """With that many, the fused kernel launches only the experts of a pass's first row."""
    experts = {"num_experts": 128, "moe_intermediate_size": 64, "norm_topk_prob": True}
    build(tmp_path, model_type="qwen3_moe", head_dim=64, num_hidden_layers=1, **experts)
    expected_model = quantize(tmp_path, also=also)
    ids = ids_without_router_ties(expected_model)
    with load(tmp_path, **FIVE_PAGES) as model:
        assert_right_every_way(model, ids, reference.logits(expected_model, ids))


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(GPTQ, marks=quick),
        EXL2,
        *(STORED / f"tiny-{name}-gptq4" for name in ("gemma3", "cohere", "phi3")),
    ],
    ids=lambda folder: folder.name,
)
def test_replayed_graphs(folder, load, real_kernels):
    ids, logits = (stored_expected if folder.parent == STORED else expected)(folder.name)
    with load(folder, **spread(folder, **FIVE_PAGES)) as model:
        for _ in range(GRAPH_AFTER):
            backend_of(model).forward([Span([5], 0, [0], 0)])
        assert_right_every_way(model, ids, logits)


@pytest.mark.parametrize("prefixes", PREFIXES)
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_text_model_inside_one_with_images(model_type, prefixes, load, real_kernels, tmp_path):
    _, keywords = WRAPPERS[model_type]
    reference.build(tmp_path, **keywords)
    expected_model = quantize(tmp_path, zeros="fitted")
    wrap_text_model(tmp_path, model_type, prefixes)
    with load(tmp_path, **FIVE_PAGES) as model:
        assert_right_every_way(model, IDS, reference.logits(expected_model, IDS))


def as_yi(folder):
    expected_model = build(folder)
    edit_tensors(folder, lambda tensors: rename(tensors, "input_layernorm", "ln1"))
    edit_tensors(folder, lambda tensors: rename(tensors, "post_attention_layernorm", "ln2"))
    return expected_model, {}


def as_minicpm(folder):
    scales = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 4.0}
    expected_model = build(folder, model_type="granite", attention_multiplier=32**-0.5, **scales)
    return expected_model, {"scale_emb": 3, "scale_depth": math.sqrt(2) / 2, "dim_model_base": 32}


def as_index(folder):
    expected_model = build(folder)
    head = expected_model.lm_head.weight.data
    head /= head.norm(dim=1, keepdim=True)
    return expected_model, {"norm_head": 1}


def as_orion(folder):
    shape = {"partial_rotary_factor": 1.0, "layer_norm_eps": 1e-6}
    return build(folder, model_type="stablelm", **shape), {"rms_norm_eps": 1e-6}


def as_gemmoe(folder):
    def store_as_gemma_does(tensors):
        tensors["model.embed_tokens.weight"] /= math.sqrt(256)
        for name in [name for name in tensors if name.endswith("norm.weight")]:
            tensors[name] -= 1

    # With every expert chosen, the router cannot tie.
    experts = {"num_local_experts": 2, "hidden_act": "gelu_pytorch_tanh", "head_dim": 32}
    expected_model = build(folder, model_type="mixtral", hidden_size=256, **experts)
    edit_tensors(folder, store_as_gemma_does)
    return expected_model, {}


UNVERIFIED = {
    "Gemmoe": as_gemmoe,
    "Index": as_index,
    "MiniCPM": as_minicpm,
    "Orion": as_orion,
    "Yi": as_yi,
}


@pytest.mark.parametrize("name", UNVERIFIED)
def test_a_family_that_only_exllamav2_knows_loads_with_a_notice(name, load, tmp_path, caplog):
    """transformers lacks them, so each is compared with a family that computes the same."""
    expected_model, config = UNVERIFIED[name](tmp_path)
    identity = {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}
    edit_json(tmp_path / "config.json", **identity, **config)
    with load(tmp_path, **FIVE_PAGES) as model:
        assert_right_every_way(model, IDS, reference.logits(expected_model, IDS))
    assert f"has not verified {name}" in caplog.text


def test_an_unknown_family_is_not_taken_for_llama(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "config.json", architectures=["Olmo2ForCausalLM"], model_type="olmo2")
    with pytest.raises(exlkit.CheckpointError, match="Olmo2ForCausalLM"):
        exlkit.load(folder, backend="exllamav2")


@pytest.mark.parametrize("case", cases("rope"), ids=case_name)
def test_rope_in_the_tables_that_the_kernels_read(case, load, tmp_path):
    config, length = case["config"], case["seq_len"]
    dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    build(tmp_path, head_dim=dim, **shape)
    sizes = ("model_type", "hidden_size", "num_attention_heads")
    rope = {key: value for key, value in config.items() if key not in sizes}
    edit_json(tmp_path / "config.json", **{"rope_parameters": ...} | rope)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}

    positions = np.unique(np.geomspace(1, length, 12).astype(int) - 1)
    with load(tmp_path, context=length) as model:
        backend = backend_of(model)
        pages = range(backend.limits.pages)
        backend.forward([Span([5], position, pages, 0) for position in positions])
        tables = backend._model._rope_tables[0].on(backend._gpus[0])
        tables = [table[: len(positions)].cpu().numpy() for table in tables]
    angles = np.outer(positions, np.tile(case["inv_freq"], 2))
    for table, wave in zip(tables, (np.sin, np.cos), strict=True):
        error = np.abs(table - case["attention_factor"] * wave(angles))
        assert (error < 6e-4 + 3e-7 * angles).all()  # FP16, and the case's own float32
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
