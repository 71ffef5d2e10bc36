import pytest
import torch
from checks import split_in_two
from vision_reference import KINDS, Reference

from exlkit.cli.main import main


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(kind, ["--format", "exl2"]) for kind in KINDS]
    + [("qwen2_vl", ["--format", "gptq", "--bits", "8"])],
    ids=str,
)
def test_logits_with_two_images(kind, flags, load, tmp_path, monkeypatch):
    wanted, folder = Reference(tmp_path / "float", kind), tmp_path / "quantised"
    assert main(["quantize", str(tmp_path / "float"), "-o", str(folder), *flags]) == 0
    wanted.take_weights_of(folder)
    split = split_in_two(folder) if torch.cuda.device_count() > 1 else "auto"
    with load(folder, gpu_split=split) as model:
        assert len(model.info.gpu_plan) == min(2, torch.cuda.device_count())
        wanted.check(model, monkeypatch)
