import json
import shutil
import sys

import numpy as np
import pytest
from helpers import EXL2, GPTQ, copy_of, edit_json, edit_tensors, write_json

import exlkit
from exlkit import ExlkitError
from exlkit.checkpoint.tensors import Tensors
from exlkit.cli.main import main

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


def nest_weights(folder):
    (folder / "inner").mkdir()
    rename_weights("inner/model.safetensors")(folder)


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
    (GPTQ, config(architectures=["MiniCPMForCausalLM"], model_type="minicpm"), "MiniCPM"),
    (GPTQ, config(architectures=..., model_type="index"), "Index.*needs the exllamav2"),
    (GPTQ, config(architectures=..., model_type="falcon"), "falcon"),
    (GPTQ, config(hidden_act="gelu"), "hidden_act is 'gelu'"),
    (GPTQ, config(hidden_size=...), "hidden_size is missing"),
    (GPTQ, config(vocab_size=600), r"\[512, 128\].*\[600, 128\]"),
    (GPTQ, config(num_hidden_layers=3), "have 2 layers, and config.json gives 3"),
    (GPTQ, config(num_hidden_layers=1), "have 2 layers, and config.json gives 1"),
    (GPTQ, config(eos_token_id="2"), "eos_token_id"),
    (GPTQ, config(eos_token_id=32000), "32000, which is outside the embedding table of 512"),
    (GPTQ, rename_weights("model-00001-of-00002.safetensors"), "lacks model-00002-of-00002"),
    (GPTQ, nest_weights, "There are some in .*inner"),
    (GPTQ, quantization(quant_method="bitsandbytes"), "bitsandbytes"),
    (GPTQ, quantization(quant_method="exl3"), "exl3"),
    (GPTQ, quantization(checkpoint_format="marlin"), "marlin"),
    (GPTQ, quantization(is_marlin_format=True), "marlin"),
    (GPTQ, quantization(quant_method="awq", version="GEMV"), "GEMV"),
    (GPTQ, quantization(rotation="hadamard"), "rotation 'hadamard'.*Hadamard transform"),
    (GPTQ, config("quantize_config.json", rotation="random"), r"quantize_config\.json has rot"),
    (GPTQ, quantization(adapter={"name": "lora", "rank": 64}), "has adapter"),
    (GPTQ, config("quantize_config.json", method="qqq"), "qqq"),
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
# `inspect` reads no weights, and so cannot see these.
FAULTS_IN_VALUES = (
    "g_idx names a group",
    "not a permutation",
    "q_groups has widths",
    "q_groups does not divide",
)


@pytest.mark.parametrize(("source", "damage", "named"), FAULTS, ids=[row[2] for row in FAULTS])
def test_a_fault_in_the_folder_is_named(source, damage, named, tmp_path):
    folder = copy_of(source, tmp_path)
    damage(folder)
    with pytest.raises(exlkit.CheckpointError, match=named):
        exlkit.load(folder, backend="cpu")
    if named not in FAULTS_IN_VALUES:
        with pytest.raises(exlkit.CheckpointError, match=named):
            exlkit.inspect(folder, backend="cpu")


def test_a_family_for_gpus_alone_says_why_it_needs_one(tmp_path, monkeypatch):
    def no_gpu():
        raise exlkit.BackendError("There is no GPU.")

    monkeypatch.setattr("exlkit.loading.backend_choice.import_exllamav2", no_gpu)
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "config.json", architectures=["IndexForCausalLM"], model_type="index")
    with pytest.raises(exlkit.BackendError, match="IndexForCausalLM needs the exllamav2 backend"):
        exlkit.load(folder)


def test_inspect_checks_the_draft_model_too(tmp_path):
    with pytest.raises(exlkit.CheckpointError, match="draft_model: There is no folder"):
        exlkit.inspect(GPTQ, draft_model=tmp_path / "absent")
    with pytest.raises(exlkit.CheckpointError, match="draft_model has another tokenizer"):
        exlkit.inspect(GPTQ, draft_model=EXL2)


def test_an_activation_that_autoawq_has_scaled_is_refused(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    scales = {"model.layers.0.mlp.act.scales": np.ones(256, np.float16)}
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    with pytest.raises(exlkit.CheckpointError, match=r"mlp\.act\.scales, a scale on the"):
        exlkit.inspect(folder)


def test_every_problem_is_listed_at_once(tmp_path, capsys):
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "config.json", intermediate_size=512, rope_scaling={"type": "spiral"})
    (folder / "tokenizer.json").write_bytes(LFS)
    (folder / "generation_config.json").write_text("{")
    assert main(["inspect", str(folder), "--json"]) == 1
    printed = capsys.readouterr()
    problems = json.loads(printed.out)["problems"]
    assert len(problems) == 6 and all(problem in printed.err for problem in problems)
    for part in ("spiral", "Git LFS", "not valid JSON", "256], but config.json implies [any, 512]"):
        assert part in printed.err
    assert "1 more layer." in printed.err
    with pytest.raises(ExlkitError, match="There are 6 problems"):
        exlkit.load(folder)


def test_every_bad_shard_is_named(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    truncate(folder)
    rename_weights("model-00001-of-00003.safetensors")(folder)
    (folder / "model-00002-of-00003.safetensors").write_bytes(LFS)
    with pytest.raises(ExlkitError, match=r"(?s)lacks model-00003.*00001.* cut short.*00002.* LFS"):
        exlkit.inspect(folder)


def test_warnings_leave_the_status_0(tmp_path, capsys):
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "generation_config.json", eos_token_id=7)
    write_json(folder / "added_tokens.json", {"<pad>": 512})
    (folder / "chat_template.jinja").write_text("\n{{")
    assert main(["inspect", str(folder)]) == 0
    printed = capsys.readouterr().out
    for part in (
        "disagree about EOS",
        "line 2",
        "512 (<pad>)",
        "2 <|im_end|>",
        "On cpu         yes",
    ):
        assert part in printed


def test_inspect_reads_no_weights(monkeypatch):
    names = []
    read = Tensors.read

    def recorded_read(tensors, name):
        names.append(name)
        return read(tensors, name)

    monkeypatch.setattr(Tensors, "read", recorded_read)
    for folder in (GPTQ, EXL2):
        exlkit.inspect(folder)
    assert len(names) <= 14 and all(name.endswith("qzeros") for name in names)


def test_a_read_only_folder_of_links(tmp_path):
    (folder := tmp_path / "links").mkdir()
    for path in EXL2.iterdir():
        (folder / path.name).symlink_to(path)
    folder.chmod(0o555)
    (tmp_path / "link").symlink_to(folder)
    with exlkit.load(tmp_path / "link") as model:
        assert model.generate("Hi", max_tokens=1).token_ids
    assert len(list(folder.iterdir())) == len(list(EXL2.iterdir()))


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


@pytest.mark.parametrize(
    ("is_clone", "advice"),
    [
        (False, r"compiler.*pip install --force-reinstall"),
        (True, r"imported the sources.*another folder.*compiler.*pip install -v -e"),
    ],
)
def test_a_missing_extension_says_how_to_build_it(is_clone, advice, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "exlkit.backends.cpu._native", None)
    source = tmp_path / "exlkit/backends/cpu/machine.py"
    monkeypatch.setattr("exlkit.backends.cpu.machine.__file__", str(source))
    if is_clone:
        (tmp_path / "setup.py").touch()
    with pytest.raises(ExlkitError, match=advice):
        exlkit.load(GPTQ, backend="cpu")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_in_an_awkward_folder(encoding, tmp_path, model):
    folder = shutil.copytree(GPTQ, tmp_path / "modèle [4 bit]")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    chat, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 9, "seed": 0}
    with exlkit.load(folder) as saved:
        assert saved.generate(chat, **options).text == model.generate(chat, **options).text
