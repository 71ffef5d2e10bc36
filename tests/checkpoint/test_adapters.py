"""Reading and checking PEFT's adapters."""

import numpy as np
import pytest
import reference
import torch
from family_models import STORED, STORED_ADAPTERS, stored_expected
from helpers import GPTQ, copy_of, edit_json, edit_tensors, read_json, relative_error, write_json
from safetensors.numpy import save_file

import exlkit
from exlkit.checkpoint.adapters import Adapter
from exlkit.checkpoint.folder import Checkpoint
from exlkit.loading.settings import Settings

PLAIN = STORED / "tiny-llama-lora-qv"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("name", STORED_ADAPTERS)
def test_merging_what_is_read_gives_pefts_logits(name):
    adapter = Adapter(STORED / name, Checkpoint(GPTQ).decoder)
    model = reference.with_decoded_weights(GPTQ)
    for projection in adapter.ranks:
        update = adapter.read(projection)
        model.get_submodule(projection).weight.data += torch.from_numpy(update.b @ update.a)
    ids, expected = stored_expected(name)
    assert relative_error(reference.logits(model, ids), expected) < 0.001


def test_an_adapter_of_a_fused_module_is_split_with_it(tmp_path):
    random = np.random.default_rng(0)
    a = random.normal(size=(4, 128)).astype(np.float32)
    b = random.normal(size=(256, 4)).astype(np.float32)
    prefix = "base_model.model.model.layers.1.self_attn.qkv_proj"
    tensors = {f"{prefix}.lora_A.weight": a, f"{prefix}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    write_json(tmp_path / "adapter_config.json", {"r": 4, "lora_alpha": 8})
    adapter = Adapter(tmp_path, Checkpoint(STORED / "tiny-phi3-gptq4").decoder)
    parts = [adapter.read(f"model.layers.1.self_attn.{name}_proj") for name in "qkv"]
    assert np.allclose(np.concatenate([part.b @ part.a for part in parts]), 2 * b @ a)


def config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


def renamed(old, new):
    def change(stored):
        for name in [name for name in stored if old in name]:
            values = stored.pop(name)
            if new is not None:
                stored[name.replace(old, new)] = values

    return tensors(change)


def as_pickle(folder):
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")


FAULTS = [
    (config(use_dora=True), "use_dora True, which makes it a DoRA adapter"),
    (config(modules_to_save=["lm_head"]), "modules_to_save"),
    (config(bias="all"), "bias 'all'"),
    (config(peft_type="IA3"), "peft_type 'IA3'"),
    (config(init_lora_weights="pissa"), "init_lora_weights 'pissa'"),
    (config(r=16), "a rank of 16"),
    (config(lora_alpha="big"), "lora_alpha is 'big'"),
    (config(rank_pattern={"(": 2}), "rank_pattern"),
    (lambda folder: (folder / "adapter_config.json").unlink(), r"no adapter_config\.json"),
    (as_pickle, "is a pickle"),
    (renamed("layers.1.", "layers.5."), r"another base model: it adapts model\.layers\.5"),
    (renamed("layers.1.", None), "another base model: it adapts 1 layers, and the model has 2"),
    (renamed("layers.0.self_attn.q_proj", "layers.0.self_attn.k_proj"), "another base.*64 outputs"),
    (renamed("model.layers.0.self_attn.q_proj", "lm_head"), "adapts 'lm_head'"),
    (renamed("layers.0.self_attn.q_proj.lora_B", None), r"lack .*q_proj\.lora_B"),
    (
        tensors(lambda t: t.update({f"{QUERY}.lora_magnitude_vector": np.ones(128, np.float32)})),
        "lora_magnitude_vector",
    ),
]


@pytest.mark.parametrize(("damage", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_an_adapter_that_cannot_be_applied_is_refused_by_name(damage, message, tmp_path):
    folder = copy_of(PLAIN, tmp_path)
    damage(folder)
    with pytest.raises(exlkit.CheckpointError, match=message):
        exlkit.inspect(GPTQ, lora=folder)


def test_an_adapter_of_all_linears_must_have_every_layer(tmp_path):
    folder = copy_of(PLAIN, tmp_path)
    config(target_modules="all-linear")(folder)
    renamed("layers.1.", None)(folder)
    with pytest.raises(exlkit.CheckpointError, match="it adapts 1 layers"):
        exlkit.inspect(GPTQ, lora=folder)


def test_an_adapters_own_template_gets_a_warning_if_it_differs_and_is_unused(tmp_path, caplog):
    folder = copy_of(PLAIN, tmp_path)
    template = folder / "chat_template.jinja"
    template.write_bytes((GPTQ / template.name).read_bytes() + b"\n")
    exlkit.inspect(GPTQ, lora=folder)
    template.write_text("{{ messages[0].content }}")
    exlkit.inspect(GPTQ, lora=folder, chat_template=template)
    assert not caplog.text
    exlkit.inspect(GPTQ, lora=folder)
    assert f"{template} has a chat template that differs" in caplog.text


def test_an_adapter_that_diverged_is_refused_when_it_is_read(tmp_path):
    folder = copy_of(PLAIN, tmp_path)
    edit_tensors(folder, lambda stored: stored[f"{QUERY}.lora_A.weight"].put(0, np.nan))
    adapter = Adapter(folder, Checkpoint(GPTQ).decoder)
    with pytest.raises(exlkit.CheckpointError, match="NaN"):
        adapter.read("model.layers.0.self_attn.q_proj")


def test_an_adapter_given_as_the_model_says_what_to_do():
    with pytest.raises(exlkit.CheckpointError, match="It is a LoRA adapter"):
        exlkit.inspect(PLAIN)


@pytest.mark.parametrize(
    ("lora", "locations", "default"),
    [
        ("some/name", {"default": "some/name"}, "default"),
        ("lr=1e-4", {"default": "lr=1e-4"}, "default"),
        ({"sql": "a", "chat": "b"}, {"sql": "a", "chat": "b"}, None),
        (["some/name"], {"default": "some/name"}, "default"),
        (["runs/lr=1e-4"], {"default": "runs/lr=1e-4"}, "default"),
        (["sql=a", "chat=runs/lr=1"], {"sql": "a", "chat": "runs/lr=1"}, None),
    ],
)
def test_the_ways_to_name_adapters(lora, locations, default):
    settings = Settings(lora=lora)
    assert (settings.adapter_locations, settings.default_adapter) == (locations, default)


@pytest.mark.parametrize("lora", [["a", "b"], ["x=a", "x=b"], ["x=a", "b"], {"": "a"}, {"x": 5}, 5])
def test_adapters_that_cannot_be_told_apart_are_refused(lora):
    with pytest.raises(exlkit.ExlkitError, match="lora is"):
        Settings(lora=lora)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_the_part_for_a_tower_that_never_runs_is_left_out(prefix, tmp_path):
    model = copy_of(GPTQ, tmp_path)
    text_config = read_json(model / "config.json") | {"model_type": "mistral"}
    wrapper = {"model_type": "mistral3", "text_config": text_config}
    write_json(model / "config.json", wrapper)
    adapter = copy_of(PLAIN, tmp_path / "adapter")
    tower = f"base_model.model.{prefix}vision_tower.transformer.layers.0.attention.q_proj"
    zeros = np.zeros((8, 8), np.float32)
    added = {f"{tower}.lora_A.weight": zeros, f"{tower}.lora_B.weight": zeros}
    edit_tensors(adapter, lambda stored: stored.update(added))

    ids, expected = stored_expected(PLAIN.name)
    with exlkit.load(model, lora=adapter, backend="cpu") as loaded:
        assert relative_error(loaded.logits(ids), expected) < 0.015
    with pytest.raises(exlkit.CheckpointError, match="vision_tower"):
        exlkit.inspect(GPTQ, lora=adapter)
