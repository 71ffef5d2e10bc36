"""What the GPU backend does with no GPU: planning, and explaining why it cannot run."""

import re
import subprocess
import sys

import pytest
from family_models import STORED
from helpers import CHECKPOINTS, EXL2, GPTQ, ROOT, copy_of, edit_json, edit_tensors

import exlkit
from exlkit import BackendError, ExlkitError
from exlkit.cli.main import main
from kernels_bench import gpu_check
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model

GIB = 1 << 30
SHORT = {"context": 256}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model of 24 layers, whose weights outweigh its scratch memory."""
    folder = tmp_path_factory.mktemp("deep")
    write_random_model(folder, SHAPES["tiny"] | {"num_hidden_layers": 24}, "gptq")
    return folder


def plan(folder, budgets, **settings):
    """Return the plan for these budgets in bytes."""
    split = [budget / GIB for budget in budgets]
    return exlkit.inspect(folder, gpu_split=split, **SHORT | settings).gpu_plan


def whole(folder, **settings):
    (share,) = plan(folder, [100 * GIB], **settings)
    return share


def spare(share):
    return share.budget_bytes - share.total_bytes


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
        return whole(EXL2, context=8192, **settings).cache_bytes

    values = 8192 * 2 * 64  # the keys of one layer
    assert cache() == 2 * values * 4
    assert cache(cache_tokens=16384) == 2 * cache()
    assert cache(cache_bits=4) == 2 * values * 9 / 8 + values * 4


def test_a_quantised_cache_must_stay_within_32_bit_indexes(tmp_path):
    folder = tmp_path / "model"
    heads = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    write_random_model(folder, SHAPES["tiny"] | heads, "gptq")
    most = 2**31 // 256 - SHORT["context"]
    assert whole(folder, cache_tokens=most, cache_bits=4)
    with pytest.raises(BackendError, match=r"add up to 8388864, .* can address only 8388608"):
        whole(folder, cache_tokens=most + 1, cache_bits=4)
    assert whole(folder, cache_tokens=most + 1)
    assert plan(folder, [100 * GIB] * 2, cache_tokens=most + 1, cache_bits=4, tensor_parallel=True)


@pytest.mark.parametrize("gpus", [2, 3])
def test_the_fewest_gpus_are_used_and_left_equally_full(gpus, deep):
    alone = whole(deep)
    layer_bytes = (alone.weight_bytes + alone.cache_bytes) // 24
    budget = alone.scratch_bytes + (24 // (gpus - 1) - 1) * layer_bytes
    shares = plan(deep, [budget] * 4)
    assert [share.device for share in shares] == list(range(gpus))
    assert [share.first_layer for share in shares] == [
        sum(share.layers for share in shares[:index]) for index in range(gpus)
    ]
    assert sum(share.layers for share in shares) == 24 and shares[-1].has_head
    spares = list(map(spare, shares))
    assert min(spares) > 0 and max(spares) - min(spares) < gpus * layer_bytes


def test_parallel_parts_are_equal_unless_only_unequal_ones_fit(tmp_path):
    write_random_model(tmp_path, SHAPES["tiny"] | {"num_key_value_heads": 4}, "gptq")
    half = plan(tmp_path, [GIB, 2 * GIB], tensor_parallel=True)
    assert [(share.first_kv_head, share.kv_heads) for share in half] == [(0, 2), (2, 2)]
    assert "part of layers 0 to 1 and the head (KV heads 2 to 3)" in str(half[1])
    unequal = plan(tmp_path, [half[0].total_bytes - 1, GIB], tensor_parallel=True)
    assert [(share.first_kv_head, share.kv_heads) for share in unequal] == [(0, 1), (1, 3)]


@pytest.mark.parametrize("tensor_parallel", [False, True])
def test_qwen2_72b_at_eight_bits_fits_two_cards_of_48_gb(tensor_parallel, tmp_path):
    edit_json(
        tmp_path / "config.json",
        architectures=["Qwen2ForCausalLM"],
        model_type="qwen2",
        num_hidden_layers=80,
        hidden_size=8192,
        intermediate_size=29696,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=152064,
        max_position_embeddings=32768,
        quantization_config={"quant_method": "gptq", "bits": 8, "group_size": 128},
    )
    info = exlkit.inspect(tmp_path, gpu_split=[46, 46], tensor_parallel=tensor_parallel)
    first, second = info.gpu_plan
    assert (first.kv_heads is not None) == tensor_parallel and info.warnings == []
    assert first.weight_bytes + second.weight_bytes < 1.1 * info.weight_bytes
    assert abs(spare(first) - spare(second)) < GIB


def test_the_plan_counts_a_draft_model_and_adapters():
    alone = whole(GPTQ)
    assert whole(GPTQ, draft_model=GPTQ).total_bytes == 2 * alone.total_bytes
    assert whole(GPTQ, lora=STORED / "tiny-llama-lora-qv").weight_bytes > alone.weight_bytes
    draft, model = plan(GPTQ, [alone.total_bytes] * 2, draft_model=GPTQ)
    assert (draft.layers, draft.draft_bytes, model.layers) == (0, alone.total_bytes, 2)


def test_each_way_out_is_the_least_change_that_fits(deep):
    def fits(**settings):
        try:
            return bool(plan(deep, [budget], **{"context": 4096} | settings))
        except BackendError:
            return False

    budget = whole(deep, context=4096, cache_bits=6).total_bytes
    with pytest.raises(BackendError, match=r"is [\d.]+ MiB short") as caught:
        plan(deep, [budget], context=4096)
    context = int(re.search(r"A context of (\d+) would fit", str(caught.value))[1])
    assert fits(context=context) and not fits(context=context + 256)
    assert "(--cache-bits 6)" in str(caught.value)
    assert fits(cache_bits=6) and not fits(cache_bits=8)
    layers = int(re.search(r"\(--cpu-layers (\d+)\)", str(caught.value))[1])
    assert fits(cpu_layers=layers) and not fits(cpu_layers=layers - 1)
    info = exlkit.inspect(deep, gpu_split=budget / GIB, context=4096, cpu_layers="auto")
    assert info.cpu_layers == info.gpu_plan[0].first_layer == layers
    assert exlkit.inspect(deep, gpu_split=1, context=4096, cpu_layers="auto").cpu_layers == 0
    with pytest.raises(
        BackendError, match=r"(?s)No context would fit.*No checkpoint of fewer bits"
    ):
        plan(deep, [100_000])


def test_the_bits_that_would_fit_are_named(deep):
    alone = whole(deep)
    with pytest.raises(BackendError, match=r"at most [\d.]+ bits a weight") as caught:
        plan(deep, [alone.total_bytes - alone.weight_bytes // 4])
    bits = float(re.search(r"at most ([\d.]+) bits", str(caught.value))[1])
    assert bits == pytest.approx(0.75 * exlkit.inspect(deep).bits_per_weight, abs=0.3)


def test_linears_that_run_as_fp16_are_reported(tmp_path):
    def make_groups_of_16(tensors):
        module = "model.layers.0.mlp.up_proj"
        for name in (f"{module}.scales", f"{module}.qzeros"):
            tensors[name] = tensors[name].repeat(128 // 16 // len(tensors[name]), axis=0)

    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, make_groups_of_16)
    (warning,) = exlkit.inspect(folder, gpu_split=[1]).warnings
    assert re.search(r"1 of the quantised linears .* MiB more .*no multiple of 32", warning)
    for name in ("tiny-qwen2-gptq8", "tiny-llama-gptq-mixed-old", "tiny-llama-gptq4-shortgroup"):
        assert exlkit.inspect(CHECKPOINTS / name, gpu_split=[1]).warnings == []


@pytest.mark.parametrize(
    ("folder", "gpus", "reason"),
    [
        (EXL2, 1, "it needs two GPUs"),
        (EXL2, 3, "each of 3 GPUs needs a KV head, and the model has 2"),
        (STORED / "tiny-mixtral-gptq4", 2, "mixture of experts"),
    ],
)
def test_obstacles_to_tensor_parallelism(folder, gpus, reason):
    info = exlkit.inspect(folder, gpu_split=[1] * gpus, tensor_parallel=True)
    assert reason in info.warnings[0] and info.gpu_plan[0].kv_heads is None


def test_a_rotation_that_the_kernels_cannot_do_is_refused(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "config.json", partial_rotary_factor=6 / 32)
    with pytest.raises(BackendError, match=r"cannot rotate 6 dimensions.*cpu backend"):
        plan(folder, [GIB])


def test_a_model_that_does_not_fit_is_an_error_of_the_command(capsys):
    assert main(["inspect", str(EXL2), "-gs", "0.25,0.25", "-l", "500000"]) == 1
    assert re.search(r"is [\d.]+ GiB short", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"backend": "exllamav2"}, "found no NVIDIA GPU"),
        ({"gpu_split": [20, 24]}, "gpu_split needs the exllamav2 backend"),
        ({"cache_bits": 4, "backend": "cpu"}, "cache_bits 4 is for GPUs"),
        ({"cpu_layers": 1}, "cpu_layers needs the exllamav2 backend"),
        ({"cpu_layers": 1, "backend": "cpu"}, "cpu_layers is for GPUs"),
        ({"cpu_layers": 3}, "cpu_layers is 3, and the model has 2 layers"),
        ({"cpu_layers": "half"}, "cpu_layers is 'half'"),
        ({"cpu_layers": -1}, "cpu_layers is -1"),
        ({"gpu_split": "20;24"}, "gpu_split is '20;24'"),
        ({"gpu_split": [0, 0]}, "gpu_split"),
        ({"cache_bits": 5}, "cache_bits is 5"),
    ],
)
def test_gpu_settings_with_no_gpu(settings, named):
    with pytest.raises(ExlkitError, match=named):
        exlkit.load(GPTQ, **settings)


def test_verify_with_no_gpu(capsys):
    assert main(["inspect", str(GPTQ), "--verify"]) == 1
    assert "found no NVIDIA GPU" in capsys.readouterr().err
    assert main(["inspect", str(GPTQ), "--verify", "--backend", "cpu"]) == 1
    assert "Leave out --backend cpu" in capsys.readouterr().err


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
