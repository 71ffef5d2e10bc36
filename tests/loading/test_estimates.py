"""`inspect` of a config alone, held against the checkpoints that the configs belong to."""

import json
import shutil

import pytest
from helpers import CHECKPOINTS, EXL2, GPTQ, MODEL_NAMES, copy_of, edit_json, write_json

import exlkit
from exlkit import CheckpointError, ExlkitError
from exlkit.cli.main import main

QWEN2_72B = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 8192,
    "intermediate_size": 29696,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "eos_token_id": 151645,
    "quantization_config": {"quant_method": "gptq", "bits": 8, "group_size": 128},
}


def configs_of(source, folder):
    for path in source.glob("*config.json"):
        shutil.copy(path, folder)
    return folder


# The tiny EXL2 model and the mixed one have widths that their configs do not state.
@pytest.mark.parametrize(
    "name", [name for name in MODEL_NAMES if "exl2" not in name and "mixed" not in name]
)
def test_an_estimate_is_near_the_real_checkpoint(name, tmp_path):
    real = exlkit.inspect(CHECKPOINTS / name)
    estimate = exlkit.inspect(configs_of(CHECKPOINTS / name, tmp_path))
    assert estimate.is_estimate and not real.is_estimate
    assert estimate.format == real.format
    assert estimate.weight_bytes == pytest.approx(real.weight_bytes, rel=0.02)
    assert (estimate.cache_bytes, estimate.rope) == (real.cache_bytes, real.rope)


def test_a_72b_config_is_planned_and_other_widths_are_tried(tmp_path, capsys):
    write_json(tmp_path / "config.json", QWEN2_72B)
    assert main(["inspect", str(tmp_path), "-gs", "23,23"]) == 1
    assert "does not fit" in capsys.readouterr().err
    assert main(["inspect", str(tmp_path), "-gs", "46,46", "--bits", "4"]) == 0
    report = capsys.readouterr().out
    assert "gptq, 4.16 bits a weight, as an estimate" in report and "GPU 0: layers 0" in report
    assert "Not checked: the weights" in report and "Not checked: the tokenizer" in report
    assert "Warning" not in report

    assert main(["inspect", str(tmp_path), "--bits", "3.5", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], found["is_estimate"]) == ("exl2", True)
    assert found["bits_per_weight"] == pytest.approx(3.5, abs=0.01)


def test_an_exl2_config_gives_its_mean_bits(tmp_path):
    stated = {"quant_method": "exl2", "bits": 4.65, "head_bits": 8}
    write_json(tmp_path / "config.json", QWEN2_72B | {"quantization_config": stated})
    info = exlkit.inspect(tmp_path)
    body = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 29696)
    embedding = 152064 * 8192
    assert info.weight_bytes == pytest.approx((4.65 * body + (16 + 8) * embedding) / 8, rel=0.003)


def test_bits_on_a_whole_checkpoint_keeps_its_tokenizer():
    real, estimate = exlkit.inspect(GPTQ), exlkit.inspect(GPTQ, bits=16)
    assert (estimate.format, estimate.bits_per_weight) == ("float", 16)
    assert estimate.token_names == real.token_names != {}


def test_what_cannot_be_estimated(tmp_path):
    damaged = copy_of(EXL2, tmp_path)
    next(damaged.glob("*.safetensors")).unlink()
    with pytest.raises(CheckpointError, match=r"no \.safetensors"):
        exlkit.inspect(damaged)
    (folder := tmp_path / "config").mkdir()
    write_json(folder / "config.json", QWEN2_72B)
    with pytest.raises(CheckpointError, match=r"no \.safetensors"):
        exlkit.load(folder)
    for bits in (0, 9, float("nan"), "4", True):
        with pytest.raises(ExlkitError, match="from 2 to 8, or 16"):
            exlkit.inspect(folder, bits=bits)
    edit_json(folder / "config.json", quantization_config=...)
    with pytest.raises(CheckpointError, match="--bits 4"):
        exlkit.inspect(folder)
