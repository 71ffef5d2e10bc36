"""Models that take images, with their text model and their tower on the GPUs."""

import pytest
import torch
from checks import GIB, spread
from vision_reference import KINDS, SHARP, Reference

import exlkit
from exlkit.cli.main import main
from exlkit.loading.plan import TOWER_WORKSPACE_BYTES

EXL2 = ["--format", "exl2"]
GPTQ8 = ["--format", "gptq", "--bits", "8"]


def quantised(tmp_path, kind, flags):
    expected, folder = Reference(tmp_path / "float", kind), tmp_path / "quantised"
    assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), *flags]) == 0
    expected.take_weights_of(folder)
    return expected, folder


@pytest.mark.parametrize("kind", KINDS)
def test_logits_with_two_images(kind, load, tmp_path, monkeypatch):
    expected, folder = quantised(tmp_path, kind, EXL2)
    with load(folder, **spread(folder)) as model:
        assert len(model.info.gpu_plan) == min(2, torch.cuda.device_count())
        expected.check(model, monkeypatch)


@pytest.mark.parametrize(
    "settings", [{}, {"tensor_parallel": True}, {"cpu_layers": 1}], ids=lambda keys: "".join(keys)
)
def test_qwen2_vl_in_eight_bits(settings, load, two_gpus, tmp_path, monkeypatch, caplog):
    expected, folder = quantised(tmp_path, "qwen2_vl", GPTQ8)
    with load(folder, **settings) as model:
        expected.check(model, monkeypatch)
    assert "FP16" not in caplog.text and "by layer" not in caplog.text


def test_each_axis_of_mrope_is_right_and_the_tower_is_on_a_gpu(
    load, devices, tmp_path, monkeypatch, caplog
):
    expected = Reference(tmp_path, "qwen2_vl", SHARP)
    with load(tmp_path) as model:
        (share,) = model.info.gpu_plan
        # Pretend devices have no cuBLAS, and so get no room for it.
        planned = share.vision_bytes - (0 if devices == "real" else TOWER_WORKSPACE_BYTES)
        model.generate([5, 6], max_tokens=2)  # the engine's thread takes a workspace of its own
        before = torch.cuda.memory_allocated(share.device)
        expected.check(model, monkeypatch, tolerance=0.02)
        assert 0 < torch.cuda.memory_allocated(share.device) - before < planned
    assert "on the CPU" not in caplog.text


def test_a_tower_that_does_not_fit_stays_on_the_cpu(tmp_path):
    Reference(tmp_path, "qwen2_vl")
    (share,) = exlkit.inspect(tmp_path, gpu_split=[7]).gpu_plan
    assert share.vision_bytes and "vision tower" in str(share)
    info = exlkit.inspect(tmp_path, gpu_split=[(share.total_bytes - 1) / GIB])
    assert not info.gpu_plan[0].vision_bytes
    assert "Images are encoded on the CPU" in info.warnings[-1]
