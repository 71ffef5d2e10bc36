"""Batches, the cache, splits and failures."""

import json
import logging
import runpy
import sys

import numpy as np
import pytest
import reference
import torch
from helpers import (
    EXL2,
    GPTQ,
    ROOT,
    backend_of,
    copy_of,
    edit_json,
    edit_tensors,
    random_ids,
    relative_error,
)
from splits import GIB, split_in_two

import exlkit
from exlkit import ExlkitError
from exlkit.backends.protocol import Span
from kernels_bench import gpu_check
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model

GREEDY = {"temperature": 0, "ignore_eos": True}


def spread(folder, **settings):
    """Over two GPUs where there are two."""
    split = split_in_two(folder, **settings) if torch.cuda.device_count() > 1 else "auto"
    return settings | {"gpu_split": split}


def assert_greedy(model, result, slack=0.05):
    """Each token is the best of a pass over the whole sequence, near ties aside."""
    count = len(result.token_ids)
    scores = model.logits(result.prompt_token_ids + result.token_ids)[-count - 1 : -1]
    assert (scores.max(axis=1) - scores[np.arange(count), result.token_ids]).max() < slack


@pytest.fixture
def sliding(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    mistral = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    edit_json(folder / "config.json", sliding_window=40, **mistral)
    return folder


@pytest.fixture(params=["gptq", "exl2", "sliding"])
def folder(request, sliding):
    return {"gptq": GPTQ, "exl2": EXL2, "sliding": sliding}[request.param]


def test_batched_and_cached_runs_agree_with_single_ones(folder, load):
    prompts = [random_ids(length, seed=length % 2) for length in (1, 300, 7, 250, 7, 280, 30)]
    with load(folder, **spread(folder, context=400, cache_tokens=1280)) as model:
        results = model.generate_many(prompts, max_tokens=12, **GREEDY)
        results += model.generate_many([[*prompts[1][:270], 5]] * 2, max_tokens=3, **GREEDY)
        assert results[-1].metrics.cached_tokens >= 270
        for result in results:
            assert_greedy(model, result)


@pytest.mark.parametrize("mask_entries", [1 << 24, 20_000])
def test_any_spans_on_scattered_pages(folder, load, mask_entries, monkeypatch):
    monkeypatch.setattr("exlkit.backends.exllama.attention.MAX_MASK_ENTRIES", mask_entries)
    first, second = random_ids(420, seed=1), random_ids(420, seed=2)
    with load(folder, **spread(folder, context=512, cache_tokens=1536)) as model:
        wanted = [model.logits(ids) for ids in (first, second)]
        backend, tables, done = backend_of(model), [[5, 1], [2, 3]], [0, 0]
        steps = [
            [(254, 0), (9, 1)],
            [(1, 1), (1, 1)],
            [(4, 1), (4, 3)],
            [(150, 140), (300, 1)],
            [(1, 1), (1, 0)],
        ]
        for step in steps:
            spans, rows = [], []
            for index, (count, logits) in enumerate(step):
                start, done[index] = done[index], done[index] + count
                tokens = (first, second)[index][start : done[index]]
                spans.append(Span(tokens, start, tables[index], logits))
                rows += list(wanted[index][done[index] - logits : done[index]])
            for found, row in zip(backend.forward(spans), rows, strict=True):
                assert relative_error(found, row) < 0.015
        backend.copy(1, 4, 100)
        (found,) = backend.forward([Span(first[356:357], 356, [5, 4], 1)])
        assert relative_error(found, wanted[0][356]) < 0.015


@pytest.mark.parametrize(("bits", "error"), [(8, 0.015), (6, 0.1), (4, 0.15)])
def test_quantised_cache(bits, error, load):
    ids = random_ids(300)
    wanted = reference.logits(reference.with_decoded_weights(EXL2), ids)
    with load(EXL2, **spread(EXL2, cache_bits=bits, cache_tokens=1024)) as model:
        assert relative_error(model.logits(ids), wanted) < error
        assert backend_of(model)._cache.wbits == bits
        results = model.generate_many([ids[:280], ids[:20]], max_tokens=6, **GREEDY)
        assert results[0].metrics.cached_tokens == 279
        for result in results:
            assert_greedy(model, result, slack=10 * error)


@pytest.mark.parametrize(
    ("drafting", "biases"),
    [({"ngram_draft": True}, {70: 50, 71: 50}), ({"draft_model": GPTQ}, {})],  # the first repeats
    ids=["ngram", "model"],
)
def test_drafts_rewinds_and_grammars(drafting, biases, load):
    options = {"max_tokens": 40, "logit_bias": biases, **GREEDY}
    with load(GPTQ, **drafting) as model:
        result = model.generate([5], **options)
        scores = model.logits([5, *result.token_ids])[:-1]
        scores[:, list(biases)] += 50
        assert (scores.max(axis=1) - scores[np.arange(40), result.token_ids]).max() < 0.05
        assert result.metrics.accepted_tokens > 0
        banned = result.text[3:9]
        assert banned not in model.generate([5], banned_strings=banned, **options).text
        assert model.generate([5], choices=["yes", "no"]).text in ("yes", "no")


def test_auto_picks_the_gpu_and_reports_each_one(caplog):
    with caplog.at_level(logging.INFO, "exlkit"), exlkit.load(GPTQ) as model:
        assert model.backend.startswith("exllamav2 (")
    assert "GPU 0: layers 0 to 1 and the head" in caplog.text and "held now" in caplog.text


def test_flash_attn_is_used_only_where_it_runs(load, pretend, devices):
    for capability in (8, 7):
        pretend.devices.capability[:] = [capability] * 2
        pretend.flash.calls.clear()
        try:
            with load(GPTQ) as model:
                model.logits([1, 2])
        finally:
            pretend.devices.capability[:] = [8, 8]
        is_used = devices == "pretend-flash" and capability == 8
        assert bool(pretend.flash.calls) == ("flash-attn" in model.backend) == is_used


@pytest.fixture
def capacity(pretend):
    before = list(pretend.devices.capacity)
    yield pretend.devices.capacity
    pretend.devices.capacity[:] = before


@pytest.mark.parametrize(
    ("kind", "settings"), [("gptq", {}), ("exl2", {"cache_bits": 4}), ("fp16", {})]
)
def test_an_automatic_split_survives_its_longest_prompt(
    kind, settings, load, capacity, pretend, tmp_path
):
    from exlkit.backends.exllama.backend import RESERVE_BYTES

    write_random_model(tmp_path, SHAPES["tiny"], kind)
    settings = settings | {"context": 1024}
    split = split_in_two(tmp_path, **settings)
    plan = exlkit.inspect(tmp_path, gpu_split=split, **settings).gpu_plan
    capacity[:] = [share.total_bytes + RESERVE_BYTES for share in plan]
    with load(tmp_path, **settings) as model:
        assert [(s.device, s.layers) for s in model.info.gpu_plan] == [(0, 1), (1, 1)]
        capacity[:] = [share.total_bytes for share in plan]  # not a byte beyond the plan
        pretend.extension.slow_prompt_passes.clear()
        backend_of(model).forward([Span(random_ids(1024), 0, [3, 1, 0, 2], 0)])
        assert not pretend.extension.slow_prompt_passes and not pretend.devices.unsynchronised
        model.logits(random_ids(1024))
        model.generate_many([random_ids(9, seed) for seed in range(4)], max_tokens=2)


def test_a_skipped_gpu_holds_nothing(load, two_gpus):
    before = torch.cuda.memory_allocated(0)
    with load(GPTQ, gpu_split=[0, 1]) as model:
        assert_greedy(model, model.generate([5, 6], max_tokens=3, **GREEDY))
        assert torch.cuda.memory_allocated(0) == before


def test_more_gpus_than_there_are():
    with pytest.raises(ExlkitError, match="names 99 GPUs"):
        exlkit.load(GPTQ, gpu_split=[1] * 99)


def test_running_out_of_memory_fails_the_request_and_not_the_model(load, capacity, pretend):
    with load(GPTQ) as model:
        capacity[0] = pretend.devices.allocated[0] + 4096
        with pytest.raises(ExlkitError, match="ran out of memory"):
            model.generate(random_ids(200))
        capacity[0] = GIB
        assert_greedy(model, model.generate(random_ids(200), max_tokens=3, **GREEDY))


def test_running_out_of_memory_while_loading_frees_everything(capacity, pretend, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8 * GIB, 8 * GIB))
    capacity[0] = 2_000_000
    with pytest.raises(ExlkitError, match="ran out of memory"):
        exlkit.load(GPTQ)
    assert pretend.devices.allocated == [0, 0] and not pretend.extension.handles


def test_nan_fails_only_the_request_that_meets_it(load, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][1].fill(np.nan))
    with load(folder, context=512) as model:
        with pytest.raises(ExlkitError, match="nan"):
            model.generate([5, 1] + [5] * 500)
        for result in model.generate_many([[6], [7] * 30], max_tokens=5, **GREEDY):
            assert_greedy(model, result)


def test_tensor_parallel(load, two_gpus, tmp_path, caplog):
    from exllamav2 import attn

    shape = {"hidden_size": 768, "num_attention_heads": 12, "vocab_size": 1300}
    shape |= {"num_key_value_heads": 4, "intermediate_size": 768, "rope_theta": 500.0}
    write_random_model(tmp_path, SHAPES["tiny"] | shape, "exl2")
    ids = random_ids(140)
    wanted = reference.logits(reference.with_decoded_weights(tmp_path), ids)
    with load(tmp_path, tensor_parallel=True, gpu_split=[2, 2], context=512) as model:
        assert ("tensor parallel" in model.backend) == attn.has_flash_attn
        assert (
            "by layer, not by tensor_parallel: flash-attn" in caplog.text
        ) != attn.has_flash_attn
        assert relative_error(model.logits(ids), wanted) < 0.015
        for result in model.generate_many([ids[1:], ids[5:9]], max_tokens=4, **GREEDY):
            assert_greedy(model, result)


def test_tensor_parallel_says_why_not(load, two_gpus, caplog):
    with load(GPTQ, tensor_parallel=True):
        assert "by layer, not by tensor_parallel: it needs EXL2" in caplog.text


def test_the_ported_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(EXL2)])
    runpy.run_path(ROOT / "examples/exllamav2_port.py")
    assert "tokens/s" in capsys.readouterr().out


def test_the_speed_check_runs(tmp_path, capsys, pretend, monkeypatch):
    for module in ("kernels_bench.models", "kernels_bench.peers.exllama"):
        monkeypatch.setattr(f"{module}.GRAPH_WARM_UP", 4)
    flags = ["--shape", "tiny", "-p", "40", "-n", "4", "-r", "1", "--output", str(tmp_path)]
    status, printed = gpu_check.main(flags), capsys.readouterr().out
    assert printed.count("x of ") == 6 and status == ("MISSED" in printed)
    results = json.loads((tmp_path / "gpu-exl2.json").read_text())
    assert (
        results["backend"].startswith("exllamav2") and results["versions"]["exllamav2"] == "0.3.2"
    )
