import subprocess
import sys

import numpy as np
import pytest
import reference
from family_models import BUILT_MODELS
from helpers import (
    CHECKPOINTS,
    EXL2,
    GPTQ,
    ROOT,
    copy_of,
    edit_tensors,
    random_ids,
    read_json,
    relative_error,
)
from safetensors.numpy import load_file

import exlkit
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.tensors import Tensors
from exlkit.cli.main import main
from exlkit.quantize.staging import new_folder
from exlkit.quantize.writer import write_tensors

DOWN = "model.layers.1.mlp.down_proj"
# The error of an even quantiser on Gaussian weights halves with each bit.
WEIGHT_ERROR = {2: 0.42, 3: 0.22, 4: 0.115, 5: 0.06, 6: 0.03, 8: 0.008}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    # The weights are as large as those of the checkpoints for which 0.015 was set.
    shape = {"vocab_size": 517, "intermediate_size": 192, "initializer_range": 0.06}
    reference.build(folder, "qwen2", tie_word_embeddings=True, **shape)
    return folder


def quantize(source, target, *flags):
    return main(["quantize", str(source), "-o", str(target), *map(str, flags)])


@pytest.mark.parametrize(
    ("kind", "bits"), [("exl2", b) for b in WEIGHT_ERROR] + [("gptq", b) for b in (2, 3, 4, 8)]
)
def test_every_width(source, tmp_path, kind, bits):
    assert quantize(source, tmp_path, "--format", kind, "--bits", bits) == 0
    written, original = Checkpoint(tmp_path).weights, Checkpoint(source).weights
    assert relative_error(written.decode(DOWN), original.decode(DOWN)) < WEIGHT_ERROR[bits]
    ids = random_ids(40)
    with exlkit.load(tmp_path) as model:
        assert model.info.format == kind and bits < model.info.bits_per_weight < bits + 0.7
        assert model.info.chat_template and not model.info.warnings
        found = model.logits(ids)
    decoded = reference.with_decoded_weights(tmp_path)
    assert relative_error(found, reference.logits(decoded, ids)) < 0.015
    if bits == 8:
        assert relative_error(found, reference.logits(reference.reload(source), ids)) < 0.03


@pytest.mark.parametrize(
    ("kind", "model", "file"),
    [
        ("exl2", EXL2, "output.safetensors"),
        ("gptq", CHECKPOINTS / "tiny-qwen2-gptq8", "model.safetensors"),
    ],
)
def test_the_layout_is_that_of_the_formats_own_tools(source, tmp_path, kind, model, file):
    def layout(folder):
        tensors = load_file(folder / file)
        return {n: (t.dtype, t.ndim) for n, t in tensors.items() if not n.endswith("bias")}

    assert quantize(source, tmp_path, "--format", kind, "--bits", 8) == 0
    assert layout(tmp_path) == layout(model)
    ours, theirs = (read_json(f / "config.json")["quantization_config"] for f in (tmp_path, model))
    assert ours.keys() <= theirs.keys() and ours.get("group_size", 64) == 64


@pytest.mark.parametrize("kind", ["exl2", "gptq"])
def test_zero_and_tiny_weights_with_a_short_last_group(source, tmp_path, kind):
    def shrink(tensors):
        tensors[f"{DOWN}.weight"] *= 0.01
        tensors[f"{DOWN}.weight"][:, :128] = 0

    folder = copy_of(source, tmp_path)
    edit_tensors(folder, shrink)
    assert quantize(folder, tmp_path / "q", "--format", kind, "--bits", 8, "--group-size", 128) == 0
    found, wanted = (Checkpoint(one).weights.decode(DOWN) for one in (tmp_path / "q", folder))
    assert relative_error(found, wanted) < 0.01


def test_existing_files_are_never_touched(source, tmp_path, capsys):
    (tmp_path / "mine").write_text("keep")
    for target in (tmp_path, tmp_path / "mine", source):
        assert quantize(source, target) == 1
        assert "already exists" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["keep"]


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_nothing(source, tmp_path, monkeypatch, failure):
    def fail(*_):
        raise failure

    monkeypatch.setattr("exlkit.quantize.convert.write_json", fail)
    assert quantize(source, tmp_path / "out") != 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target_exists", [False, True])
def test_what_a_kill_leaves_does_not_load_and_a_rerun_removes_it(source, tmp_path, target_exists):
    target = tmp_path / "out"
    if target_exists:
        target.mkdir()
    program = f"""
import os, shutil
from exlkit.cli.main import main
shutil.copyfile = lambda *_: os._exit(9)  # after the weights, and before the other files
main(["quantize", {str(source)!r}, "-o", {str(target)!r}])
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9
    (weights,) = tmp_path.rglob("*.safetensors")
    for folder in (weights.parent, target):
        with pytest.raises(exlkit.CheckpointError):
            exlkit.load(folder)
    assert quantize(source, target) == 0
    assert list(tmp_path.rglob(".*")) == []


def test_a_run_that_is_still_going_keeps_its_files(source, tmp_path):
    loses_the_race = pytest.raises(exlkit.ExlkitError, match="already exists")
    with loses_the_race, new_folder(tmp_path / "out") as folder:
        assert quantize(source, tmp_path / "out") == 0
        assert folder.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_mount_point_is_filled_and_not_replaced(source, tmp_path):
    """A mount point cannot be removed, and nothing can be renamed into it from outside."""
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    with new_folder(tmp_path) as folder:
        assert folder.is_relative_to(tmp_path)
        (folder / "config.json").touch()
    assert tmp_path.stat().st_ino == inode
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "lost+found"]


def test_every_chat_template_is_carried_over(source, tmp_path):
    folder = copy_of(source, tmp_path)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ messages }}")
    assert quantize(folder, tmp_path / "out") == 0
    copy = tmp_path / "out/additional_chat_templates/tool_use.jinja"
    assert copy.read_text() == "{{ messages }}"


@pytest.mark.parametrize("kind", ["exl2", "gptq"])
@pytest.mark.parametrize("name", [name for name in BUILT_MODELS if "," not in name])
def test_every_family(name, kind, tmp_path):
    reference.build(tmp_path / "float", **BUILT_MODELS[name])
    assert quantize(tmp_path / "float", tmp_path / "out", "--format", kind, "--bits", 8) == 0
    source, written = Checkpoint(tmp_path / "float"), Checkpoint(tmp_path / "out")
    for projection in source.decoder.projections():
        weights = written.weights.decode(projection.name), source.weights.decode(projection.name)
        assert relative_error(*weights) < WEIGHT_ERROR[8]
        biases = written.weights.bias(projection.name), source.weights.bias(projection.name)
        assert np.array_equal(*biases)
        linear = written.weights.linears[projection.name]
        is_router = projection.name.endswith((".gate", "_gate"))
        stays_float = is_router or (projection.name == "lm_head" and kind == "gptq")
        assert linear.format == ("float" if stays_float else kind)
        # exllamav2 cannot read fused linears, and readers of GPTQ expect the source's.
        source_part = source.weights.linears[projection.name].part
        assert linear.part == (None if kind == "exl2" else source_part)
    for norm in source.decoder.norms():
        assert np.array_equal(written.weights.norm_gain(norm), source.weights.norm_gain(norm))


@pytest.mark.parametrize("kind", ["exl2", "gptq"])
def test_a_checkpoint_from_the_first_release_gives_the_logits_that_it_gave(kind):
    folder = ROOT / f"tests/data/released/quantize-{kind}"
    recorded = load_file(folder.with_suffix(".logits.safetensors"))
    with exlkit.load(folder) as model:
        assert model.info.chat_template and not model.info.warnings
        logits = model.logits(recorded["input_ids"].tolist())
    assert relative_error(logits, recorded["logits"]) < 0.015


def test_what_cannot_be_converted_is_named(source, tmp_path, capsys):
    damaged = copy_of(source, tmp_path)
    edit_tensors(damaged, lambda tensors: np.put(tensors[f"{DOWN}.weight"], 5, np.nan))
    for folder, flags, named in [
        (GPTQ, [], "already quantised"),
        (source, ["--format", "gptq", "--bits", 6], "--bits is 6"),
        (source, ["--group-size", 48], "--group-size is 48"),
        (damaged, [], f"{DOWN}.weight has a value that is NaN"),
    ]:
        assert quantize(folder, tmp_path / "out", *flags) == 1
        assert named in capsys.readouterr().err


@pytest.mark.parametrize("exl2", [False, True])
def test_large_models_are_sharded(tmp_path, exl2):
    tensors = {f"t{index}": np.full(100, index, np.float32) for index in range(5)}
    write_tensors(tmp_path, tensors.items(), exl2=exl2, shard_bytes=800)
    assert (tmp_path / f"{'output' if exl2 else 'model'}-00003-of-00003.safetensors").exists()
    assert (tmp_path / "model.safetensors.index.json").exists() != exl2
    stored = Tensors.in_folder(tmp_path)
    assert all(np.array_equal(stored.read(name), values) for name, values in tensors.items())


def test_the_terms_of_use_are_carried_over_however_they_are_spelt(source, tmp_path):
    folder = copy_of(source, tmp_path)
    names = ["LICENSE", "licence.txt", "Notice", "USE_POLICY.md"]
    for name in names:
        (folder / name).write_text(name)
    assert quantize(folder, tmp_path / "out") == 0
    assert [(tmp_path / "out" / name).read_text() for name in names] == names
