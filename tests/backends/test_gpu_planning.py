"""What the GPU backend does with no GPU: planning, repacking, and explaining why it cannot run."""

import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import CHECKPOINTS, EXL2, GPTQ, ROOT, copy_of, edit_json

import exlkit
from exlkit import ExlkitError
from exlkit.backends.exllama.repack import as_four_bit_gptq
from exlkit.checkpoint.folder import Checkpoint
from exlkit.cli.main import main
from kernels_bench import gpu_check

NARROW = ["gptq2", "gptq3", "gptq3-old", "gptq4-zero0", "gptq4-v2", "gptq4-actorder", "autoawq"]


@pytest.mark.parametrize("name", NARROW)
def test_repacking_is_exact(name):
    weights = Checkpoint(CHECKPOINTS / f"tiny-llama-{name}").weights
    shifts, mirrored = 4 * np.arange(8, dtype=np.uint32), 0
    for module in list(weights.linears)[:-1]:
        stored, wanted = as_four_bit_gptq(weights.read(module)), weights.decode(module)
        outputs, inputs = wanted.shape
        codes = (stored["qweight"][:, None] >> shifts[:, None] & 15).reshape(inputs, outputs)
        zeros = (stored["qzeros"][:, :, None] >> shifts & 15).reshape(-1, outputs) + 1
        group = stored.get("g_idx", np.arange(inputs) * len(zeros) // inputs)
        assert zeros.max() <= 15
        assert np.array_equal((codes - zeros[group]) * stored["scales"][group], wanted.T)
        mirrored += (stored["scales"] < 0).sum()
    assert mirrored == 256 or name != "gptq4-zero0"


def test_a_plan_needs_neither_a_gpu_nor_torch():
    program = f"""
import sys
from exlkit.cli.main import main
assert main(["inspect", {str(EXL2)!r}, "-gs", "0,24"]) == 0
assert not {{"torch", "exllamav2"}} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "GPU 1: layers 0 to 1 and the head; weights" in done.stdout


def test_the_cache_is_counted_at_its_width():
    def cache(**settings):
        return exlkit.inspect(EXL2, gpu_split=8, context=8192, **settings).gpu_plan[0].cache_bytes

    values = 8192 * 2 * 64  # the keys of one layer
    assert cache() == pytest.approx(2 * values * 4, rel=0.01)
    assert cache(cache_tokens=16384) == pytest.approx(2 * cache(), rel=0.01)
    assert cache(cache_bits=4) == pytest.approx(2 * values * 9 / 8 + values * 4, rel=0.01)


def test_the_context_that_is_suggested_is_the_longest_that_fits(capsys):
    assert main(["inspect", str(EXL2), "-gs", "0.25,0.25", "-l", "500000"]) == 1
    message = capsys.readouterr().err
    assert re.search(r"is [\d.]+ GiB short", message)
    context = int(re.search(r"A context of (\d+) would fit", message)[1])
    plan = exlkit.inspect(EXL2, gpu_split="0.25,0.25", context=context).gpu_plan
    assert all(share.total_bytes <= share.budget_bytes for share in plan)
    with pytest.raises(ExlkitError, match="short"):
        exlkit.inspect(EXL2, gpu_split=[0.25, 0.25], context=context + 256)
    with pytest.raises(ExlkitError, match="No context would fit"):
        exlkit.inspect(EXL2, gpu_split=[0.0001])


@pytest.mark.parametrize(
    ("name", "notice"),
    [
        ("tiny-qwen2-gptq8", r"4 of 5 blocks run as FP16, which takes 0\.\d MiB more.*8-bit GPTQ"),
        ("tiny-llama-gptq-mixed-old", "3 of 5 .* 1 for mixing"),
        ("tiny-llama-gptq4-shortgroup", "2 of 5 .* widths"),
    ],
)
def test_blocks_that_run_as_fp16_are_reported(name, notice):
    (warning,) = exlkit.inspect(CHECKPOINTS / name, gpu_split=[8]).warnings
    assert re.search(notice, warning)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"architectures": ["MistralForCausalLM"], "model_type": "mistral"}, "sliding window"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({}, "multiple of 128"),
    ],
)
def test_obstacles_to_tensor_parallelism(config, reason, tmp_path):
    folder = copy_of(EXL2, tmp_path)
    edit_json(folder / "config.json", **config)
    assert reason in exlkit.inspect(folder, gpu_split=[8, 8], tensor_parallel=True).warnings[0]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"backend": "exllamav2"}, "found no NVIDIA GPU"),
        ({"gpu_split": [20, 24]}, "gpu_split needs the exllamav2 backend"),
        ({"cache_bits": 4, "backend": "cpu"}, "cache_bits is for GPUs"),
        ({"gpu_split": "20;24"}, "gpu_split is '20;24'"),
        ({"gpu_split": [0, 0]}, "gpu_split"),
        ({"cache_bits": 5}, "cache_bits is 5"),
    ],
)
def test_gpu_settings_with_no_gpu(settings, named):
    with pytest.raises(ExlkitError, match=named):
        exlkit.load(GPTQ, **settings)


def test_the_gpu_check_fails_without_a_gpu():
    command = ["make", "gpu-check", f"GPU_PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0 and "found no NVIDIA GPU" in done.stderr


def test_the_gpu_check_judges_each_target():
    def row(test, rate, ratio):
        return {"test": test, "median_ts": rate, "peers": {"exllamav2 generator": {"ratio": ratio}}}

    rows = [row("pp8", 900, 1.1), row("tg8", 100, 0.9), row("tg8 x8", 390, None)]
    verdicts = [(ratio, least) for _, ratio, least in gpu_check.judge({"rows": rows})]
    assert verdicts == [(1.1, 1.0), (0.9, 1.0), (3.9, 4.0)]
