import shutil
import sys

import numpy as np
import pytest
from helpers import EXL2, GPTQ, copy_of, edit_json, edit_tensors, write_json

import exlkit
from exlkit import ExlkitError

Q_PROJ = "model.layers.0.self_attn.q_proj"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def remove(name):
    return lambda folder: (folder / name).unlink()


def write(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def config(name="config.json", **changes):
    return lambda folder: edit_json(folder / name, **changes)


def quantization(**settings):
    return config(quantization_config=settings)


def poke(name, value):
    return lambda folder: edit_tensors(folder, lambda tensors: np.put(tensors[name], 0, value))


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])


def lose_a_shard(folder):
    files = {"a": "model.safetensors", "b": "model-2.safetensors"}
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})


def rename_weights(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


FAULTS = [
    (GPTQ, remove("config.json"), r"no config\.json"),
    (GPTQ, remove("tokenizer.json"), r"neither tokenizer\.json"),
    (GPTQ, remove("model.safetensors"), r"no \.safetensors.*branch"),
    (GPTQ, rename_weights("pytorch_model.bin"), "Pickle"),
    (GPTQ, rename_weights("model.gguf"), "GGUF"),
    (GPTQ, write("config.json", b"{"), r"config\.json is not valid JSON"),
    (GPTQ, write("config.json", b"[]"), "JSON object"),
    (GPTQ, write("config.json", b'{"a": "\xe9"}'), "not UTF-8"),
    (GPTQ, write("model.safetensors", LFS), r"model\.safetensors is a Git LFS pointer"),
    (GPTQ, write("tokenizer.json", LFS), r"tokenizer\.json is a Git LFS pointer"),
    (GPTQ, write("model.safetensors", b"<!DOCTYPE html>"), "web page"),
    (GPTQ, write("model.safetensors", b""), "cut short"),
    (GPTQ, truncate, r"model\.safetensors is cut short"),
    (GPTQ, lose_a_shard, r"lacks model-2\.safetensors"),
    (GPTQ, lambda f: shutil.copy(f / "model.safetensors", f / "old.safetensors"), "both hold"),
    (GPTQ, config(architectures=["GemmaForCausalLM"], model_type="gemma"), "GemmaForCausalLM"),
    (GPTQ, config(architectures=..., model_type="phi3"), "Phi3.*needs the exllamav2"),
    (GPTQ, config(architectures=..., model_type="falcon"), "falcon"),
    (GPTQ, config(hidden_act="gelu"), "hidden_act is 'gelu'"),
    (GPTQ, config(hidden_size=...), "hidden_size is missing"),
    (GPTQ, config(vocab_size=600), r"\[512, 128\].*\[600, 128\]"),
    (GPTQ, config(num_hidden_layers=3), r"lack model\.layers\.2"),
    (GPTQ, config(num_hidden_layers=1), "more layers"),
    (GPTQ, config(eos_token_id="2"), "eos_token_id"),
    (GPTQ, quantization(quant_method="bitsandbytes"), "bitsandbytes"),
    (GPTQ, quantization(quant_method="exl3"), "exl3"),
    (GPTQ, quantization(checkpoint_format="marlin"), "marlin"),
    (GPTQ, quantization(is_marlin_format=True), "marlin"),
    (GPTQ, quantization(quant_method="awq", version="GEMV"), "GEMV"),
    (GPTQ, quantization(pack_dtype="int16"), "pack_dtype"),
    (GPTQ, quantization(checkpoint_format="gptq_v2"), r"gptq_v2 but quantize_config\.json"),
    (GPTQ, config("quantize_config.json", format="bitblas"), r"quantize_config\.json.*bitblas"),
    (GPTQ, config("tokenizer.json", decoder={"type": "WordPiece"}), "WordPiece"),
    (GPTQ, config("tokenizer.json", normalizer={"type": "Odd"}), r"tokenizer\.json is damaged"),
    (GPTQ, poke(f"{Q_PROJ}.g_idx", 99), "g_idx names a group"),
    (EXL2, poke(f"{Q_PROJ}.q_invperm", 9999), "not a permutation"),
    (EXL2, poke(f"{Q_PROJ}.q_groups", 7), "q_groups has widths"),
    (EXL2, poke(f"{Q_PROJ}.q_groups", 2), "q_groups does not divide"),
    (EXL2, write("tokenizer.model", b"junk"), "not a SentencePiece model"),
]


@pytest.mark.parametrize(("source", "damage", "named"), FAULTS, ids=[row[2] for row in FAULTS])
def test_a_fault_in_the_folder_is_named(source, damage, named, tmp_path):
    folder = copy_of(source, tmp_path)
    damage(folder)
    with pytest.raises(ExlkitError, match=named):
        exlkit.load(folder)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"contxt": 5}, "contxt. Did you mean context"),
        ({"context": 0}, "context is 0"),
        ({"backend": "tpu"}, "backend is 'tpu'"),
        ({"threads": 0}, "threads"),
        ({"rope_scale": 2, "rope_yarn": 2}, "only one"),
        ({"context": 100, "cache_tokens": 50}, "cache_tokens is 50"),
        ({"chat_template": "{% if %}"}, "line 1"),
    ],
)
def test_bad_settings(settings, named):
    with pytest.raises(ExlkitError, match=named):
        exlkit.load(GPTQ, **settings)


def test_bad_names(tmp_path):
    with pytest.raises(ExlkitError, match="There is no folder"):
        exlkit.load(tmp_path / "absent")
    with pytest.raises(ExlkitError, match="is not a folder"):
        exlkit.load(GPTQ / "model.safetensors")
    copy_of(GPTQ, tmp_path)
    with pytest.raises(ExlkitError, match=f"Did you mean .*{GPTQ.name}"):
        exlkit.load(tmp_path)


def test_a_missing_extension_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "exlkit.backends.cpu._native", None)
    with pytest.raises(ExlkitError, match=r"compiler.*pip install"):
        exlkit.load(GPTQ, backend="cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_in_an_awkward_folder(encoding, tmp_path, model):
    folder = shutil.copytree(GPTQ, tmp_path / "modèle [4 bit]")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    chat, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 9, "seed": 0}
    with exlkit.load(folder) as saved:
        assert saved.generate(chat, **options).text == model.generate(chat, **options).text
