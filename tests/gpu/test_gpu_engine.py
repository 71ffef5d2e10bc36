"""Whole requests on the GPUs, the memory that they take, and failures."""

import gc
import json
import logging
import runpy
import sys

import numpy as np
import pytest
import torch
from checks import GIB, GREEDY, assert_greedy, build, quantize, split_in_two, spread
from family_models import BUILT_MODELS, STORED
from helpers import EXL2, GPTQ, ROOT, backend_of, copy_of, edit_tensors, random_ids

import exlkit
from exlkit import BackendError, ExlkitError
from exlkit.backends.protocol import Span
from kernels_bench import gpu_check


@pytest.fixture
def capacity(pretend):
    before = list(pretend.devices.capacity)
    yield pretend.devices.capacity
    pretend.devices.capacity[:] = before


@pytest.mark.parametrize("folder", [GPTQ, EXL2], ids=["gptq", "exl2"])
def test_batched_and_cached_runs_agree_with_single_ones(folder, load):
    prompts = [random_ids(length, seed=length % 2) for length in (1, 300, 7, 250, 7, 280, 30)]
    with load(folder, **spread(folder, context=400, cache_tokens=1280)) as model:
        results = model.generate_many(prompts, max_tokens=12, **GREEDY)
        results += model.generate_many([[*prompts[1][:270], 5]] * 2, max_tokens=3, **GREEDY)
        assert results[-1].metrics.cached_tokens >= 270
        for result in results:
            assert_greedy(model, result)


@pytest.mark.parametrize(
    ("drafting", "biases"),
    [({"ngram_draft": True}, {70: 50, 71: 50}), ({"draft_model": GPTQ}, {})],  # the first repeats
    ids=["ngram", "model"],
)
def test_drafts_rewinds_and_grammars(drafting, biases, load):
    options = {"max_tokens": 24, "logit_bias": biases, **GREEDY}
    with load(GPTQ, **drafting) as model:
        result = model.generate([5], **options)
        scores = model.logits([5, *result.token_ids])[:-1]
        scores[:, list(biases)] += 50
        assert (scores.max(axis=1) - scores[np.arange(24), result.token_ids]).max() < 0.05
        assert result.metrics.accepted_tokens > 0
        banned = result.text[3:9]
        assert banned not in model.generate([5], banned_strings=banned, **options).text
        assert model.generate([5], choices=["yes", "no"]).text in ("yes", "no")


def test_auto_picks_the_gpu_and_reports_each_one(caplog):
    with caplog.at_level(logging.INFO, "exlkit"), exlkit.load(GPTQ) as model:
        assert model.backend.startswith("exllamav2 (")
    assert "GPU 0: layers 0 to 1 and the head" in caplog.text and "held now" in caplog.text


# The keywords of `build`, `quantize` and `load`.
MEMORY_CASES = {
    "gptq": ({}, {"act_order": True}, {}),
    "fp16": ({}, None, {}),
    "8 bits": ({}, {"bits": 8}, {}),
    "capped and sliding": (BUILT_MODELS["gemma2"], None, {}),
    "parallel, 8 bits": ({}, {"bits": 8}, {"tensor_parallel": True}),
    "a layer on the CPU": ({}, {}, {"cpu_layers": 1}),
    "a draft model": ({}, {}, {"draft_model": GPTQ}),
    "real: a 4-bit cache": ({}, {}, {"cache_bits": 4}),
    "real: experts": (BUILT_MODELS["qwen2_moe"], {}, {}),
}


@pytest.mark.parametrize("case", MEMORY_CASES)
def test_the_longest_passes_stay_within_the_plan(
    case, load, capacity, pretend, use_attention, tmp_path, request
):
    from exlkit.backends.exllama.backend import RESERVE_BYTES

    if case.startswith("real"):
        request.getfixturevalue("real_kernels")
    use_attention("torch attention")  # which takes the most memory
    config, rounding, settings = MEMORY_CASES[case]
    build(tmp_path, **config | {"intermediate_size": 2048})
    if rounding is not None:
        quantize(tmp_path, **rounding)
    settings = settings | {"context": 768}
    if settings.keys() & {"tensor_parallel", "draft_model", "cpu_layers"}:
        plan = exlkit.inspect(tmp_path, gpu_split=[1, 1], **settings).gpu_plan
    else:
        split = split_in_two(tmp_path, **settings)
        plan = exlkit.inspect(tmp_path, gpu_split=split, **settings).gpu_plan
    for share in plan:
        capacity[share.device] = share.total_bytes + RESERVE_BYTES
        torch.cuda.reset_peak_memory_stats(share.device)
    with load(tmp_path, **settings) as model:
        assert [s.total_bytes for s in model.info.gpu_plan] == [s.total_bytes for s in plan]
        pretend.extension.slow_prompt_passes.clear()
        backend_of(model).forward([Span(random_ids(768), 0, [2, 0, 1], 200)])
        assert not pretend.extension.slow_prompt_passes and not pretend.devices.unsynchronised
        model.generate_many([random_ids(9, seed) for seed in range(3)], max_tokens=3)
    assert all(pretend.devices.peak[share.device] <= share.total_bytes for share in plan)


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        (EXL2, {"tensor_parallel": True}),
        (GPTQ, {"lora": STORED / "tiny-llama-lora-rslora-patterns", "tensor_parallel": True}),
        (STORED / "tiny-qwen3-ct-w8a16", {}),
        (STORED / "tiny-qwen2-moe-gptq4", {}),
    ],
    ids=["exl2", "adapter", "8 bits", "experts"],
)
def test_all_weights_fit_the_one_allocation_planned_for_them(folder, settings, load, monkeypatch):
    from exlkit.backends.exllama.devices import Gpu

    reserve, allocations = Gpu.reserve, set()

    def recording(gpu, *shape, dtype):
        tensor = reserve(gpu, *shape, dtype=dtype)
        allocations.add(tensor.untyped_storage().data_ptr())
        return tensor

    monkeypatch.setattr(Gpu, "reserve", recording)
    with load(folder, **settings) as model:
        assert len(allocations) == len(model.info.gpu_plan)


@pytest.mark.parametrize(("gpu_split", "used"), [([0, 1], 1), ("auto", 0)])
def test_a_gpu_that_is_not_needed_gets_no_context(gpu_split, used, load, pretend):
    pretend.devices.contexts.clear()
    with load(GPTQ, gpu_split=gpu_split) as model:
        assert_greedy(model, model.generate([5, 6], max_tokens=3, **GREEDY))
    assert pretend.devices.contexts == {used}


@pytest.mark.quick
def test_the_worker_does_not_stay_on_a_skipped_gpu(load, pretend, real_kernels, monkeypatch):
    """The kernels switch back to the thread's own device after each call, which opens a context."""
    from exllamav2.ext import exllamav2_ext

    run_mlp, current_devices = exllamav2_ext.q_mlp_forward_, set()

    def recording(*arguments):
        current_devices.add(torch.cuda.current_device())
        run_mlp(*arguments)

    monkeypatch.setattr(exllamav2_ext, "q_mlp_forward_", recording)
    with load(GPTQ, gpu_split=[0, 1]) as model:
        model.generate([5, 6], max_tokens=2)
    assert current_devices == {1}


def test_a_card_that_torch_cannot_use_is_skipped_or_refused(load, pretend, monkeypatch, caplog):
    monkeypatch.setattr(pretend.devices, "capability", [6, 8])
    with load(GPTQ) as model:
        assert [share.device for share in model.info.gpu_plan] == [1]
    assert "compute capability 6.0" in caplog.text
    with pytest.raises(BackendError, match=r"capability 6\.0.* Give it 0 in gpu_split"):
        exlkit.load(GPTQ, gpu_split=[1, 1])


def test_more_gpus_than_there_are():
    with pytest.raises(BackendError, match="names 99 GPUs"):
        exlkit.load(GPTQ, gpu_split=[1] * 99)


def test_a_budget_beyond_what_is_free_is_lowered_with_a_warning(load, pretend, caplog):
    with load(GPTQ, gpu_split=[24]) as model:
        assert model.info.gpu_plan[0].budget_bytes == 7.5 * GIB
    assert "allows 24.00 GiB on GPU 0, which has only 7.50 GiB to give" in caplog.text


def test_only_the_first_pass_claims_the_planned_memory_in_one_block(load, pretend):
    with load(GPTQ, context=32768) as model:
        (share,) = model.info.gpu_plan
        peaks = []
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats(0)
            backend_of(model).forward([Span([5], 0, [0], 1)])
            peaks.append(torch.cuda.max_memory_allocated(0))
    assert peaks[1] < share.total_bytes - (2 << 20) < peaks[0] <= share.total_bytes


def test_that_block_is_claimed_again_after_another_load_has_released_it(load, pretend):
    with load(GPTQ, context=32768) as model:
        (share,) = model.info.gpu_plan
        backend_of(model).forward([Span([5], 0, [0], 1)])
        with load(EXL2):
            pass
        torch.cuda.reset_peak_memory_stats(0)
        backend_of(model).forward([Span([5], 0, [0], 1)])
        assert share.total_bytes - (2 << 20) < pretend.devices.peak[0] <= share.total_bytes


def test_cublas_takes_its_workspace_while_no_model_s_block_is_in_torch_s_cache(
    load, pretend, monkeypatch
):
    """torch would cut the workspace from that block, and could then never release the block."""
    block_was_claimed = []

    def take_workspace():
        block_was_claimed.append(pretend.devices.peak[0] > pretend.devices.allocated[0] + (1 << 20))

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: torch.cuda.reset_peak_memory_stats(0))
    monkeypatch.setattr(torch.cuda, "current_blas_handle", take_workspace)
    with load(GPTQ, context=32768) as first, load(GPTQ, context=32768) as second:
        for model in (first, second):
            backend_of(model).forward([Span([5], 0, [0], 1)])
    assert block_was_claimed == [False, False]


def test_a_smaller_model_claims_the_block_that_a_larger_one_will_share(load, pretend):
    """torch would keep a smaller block beside the larger one."""

    def claimed_by(model):
        torch.cuda.reset_peak_memory_stats(0)
        backend_of(model).forward([Span([5], 0, [0], 1)])
        return pretend.devices.peak[0] - pretend.devices.allocated[0]

    with load(GPTQ, context=32768) as larger, load(GPTQ, context=256) as smaller:
        assert claimed_by(smaller) == claimed_by(larger) > 1 << 20


def test_a_second_model_is_not_given_the_first_one_s_working_memory(load, pretend):
    with load(GPTQ, context=32768) as first:
        (share,) = first.info.gpu_plan
        with load(EXL2) as second:
            assert second.info.gpu_plan[0].budget_bytes == share.budget_bytes - share.total_bytes
    with load(EXL2) as alone:
        assert alone.info.gpu_plan[0].budget_bytes == share.budget_bytes


def test_running_out_of_memory_fails_the_request_and_not_the_model(load, capacity, pretend):
    with load(GPTQ) as model:
        capacity[0] = pretend.devices.allocated[0] + 4096
        with pytest.raises(BackendError, match="ran out of memory"):
            model.generate(random_ids(200))
        capacity[0] = GIB
        assert_greedy(model, model.generate(random_ids(200), max_tokens=3, **GREEDY))


def test_running_out_of_memory_while_loading_frees_everything(capacity, pretend, monkeypatch):
    with exlkit.load(GPTQ):
        capacity[0] = pretend.devices.allocated[0] - 20_000
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8 * GIB, 8 * GIB))
    with pytest.raises(BackendError, match="ran out of memory"):
        exlkit.load(GPTQ)
    assert pretend.devices.allocated == [0, 0] and not pretend.extension.handles


def test_closing_frees_the_gpus_without_waiting_for_the_garbage_collector(pretend):
    gc.collect()
    gc.disable()
    try:
        with exlkit.load(GPTQ, tensor_parallel=True) as model:
            model.generate([5, 6], max_tokens=2)
        assert pretend.devices.allocated == [0, 0]
    finally:
        gc.enable()


@pytest.fixture
def nan_model(load, tmp_path):
    """Token 1's embedding is NaN, which the kernels' norms turn into a finite number."""
    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][1].fill(np.nan))
    with load(folder, context=256, cache_tokens=512) as model:
        yield model


@pytest.mark.quick
def test_nan_fails_only_the_requests_that_meet_it(nan_model):
    for ending in (6, 7):  # the second finds the NaN in the prefix cache
        with pytest.raises(ExlkitError, match=r"(?i)nan"):
            nan_model.generate([5, 1] + [5] * 40 + [ending])
    for result in nan_model.generate_many([[5, 6], [7] * 30], max_tokens=5, **GREEDY):
        assert_greedy(nan_model, result)


def test_nan_spoils_exactly_the_logits_that_follow_it(nan_model):
    def nan_rows(*spans):
        return np.isnan(backend_of(nan_model).forward(spans)).all(axis=1).tolist()

    assert nan_rows(Span([5, 1, 5], 0, [0], 3), Span([5], 0, [1], 1)) == [False, True, True, False]
    backend_of(nan_model).copy(0, 1, 3)
    assert nan_rows(Span([5], 3, [1], 1), Span([6], 1, [0], 1)) == [True, False]


@pytest.mark.hub
def test_the_starter_model_over_two_gpus_streams_the_cpus_tokens(load, two_gpus, real_kernels):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"temperature": 0, "max_tokens": 8}
    with exlkit.load(backend="cpu") as on_cpu:
        expected = on_cpu.generate(chat, **options)
    (whole,) = exlkit.inspect(gpu_split=[1], context=256).gpu_plan
    budget = (whole.total_bytes - whole.weight_bytes // 4) / GIB
    with load(None, gpu_split=[budget, budget], context=256) as model:
        assert len(model.info.gpu_plan) == 2
        stream = model.stream(chat, **options)
        assert "".join(chunk.text for chunk in stream) == expected.text
        assert stream.result.token_ids == expected.token_ids and "Paris" in expected.text


def test_the_ported_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(EXL2)])
    runpy.run_path(ROOT / "examples/exllamav2_port.py")
    assert "tokens/s" in capsys.readouterr().out


def test_the_speed_check_runs(tmp_path, capsys, pretend, monkeypatch):
    for module in ("kernels_bench.timed", "kernels_bench.peers.exllama"):
        monkeypatch.setattr(f"{module}.GRAPH_WARM_UP", 4)
    flags = ["--shape", "tiny", "-p", "8", "-n", "4", "-r", "1", "--output", str(tmp_path)]
    status, printed = gpu_check.main(flags), capsys.readouterr().out
    assert printed.count("x of ") == 6 and status == ("MISSED" in printed)
    assert len(list(tmp_path.glob("gpu-*.json"))) == len(gpu_check.RUNS)
    assert printed.count("tensor parallel") == 2 and "after 2 of 2 layers on cpu" in printed
    results = json.loads((tmp_path / "gpu-exl2.json").read_text())
    assert (
        results["backend"].startswith("exllamav2") and results["versions"]["exllamav2"] == "0.3.2"
    )
