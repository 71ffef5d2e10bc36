"""Short passes that are replayed as CUDA graphs, against transformers' logits."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import torch
from checks import (
    ATTENTIONS,
    FIVE_PAGES,
    GREEDY,
    assert_greedy,
    assert_right_every_way,
    build,
    quantize,
    rows_every_way,
    spread,
)
from family_models import BUILT_MODELS, STORED, STORED_ADAPTERS, stored_expected
from helpers import EXL2, GPTQ, backend_of, edit_tensors, expected, random_ids, relative_error

import exlkit
from exlkit.backends.protocol import Span

IDS = random_ids(40)
quick = pytest.mark.quick


@pytest.fixture
def replays(monkeypatch):
    """A list that gains an entry for each graph that is replayed."""
    entries, replay = [], torch.cuda.CUDAGraph.replay

    def counted(graph):
        entries.append(None)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
    return entries


@pytest.fixture
def capture_at_once(monkeypatch):
    monkeypatch.setattr("exlkit.backends.exllama.graphs._PASSES_BEFORE_CAPTURE", 1)


def run_passes(model, count, rows, **span):
    for _ in range(count):
        backend_of(model).forward([Span([5] * rows, 0, [0], 0, **span)])


def assert_replays_are_right(model, replays, ids, logits, **span):
    """Capture passes of 1 to 5 rows on other tokens and positions, and then check their replays."""
    list(rows_every_way(model, random_ids(45, seed=9), **span))
    replays.clear()
    assert_right_every_way(model, ids, logits, **span)
    assert len(replays) >= 12 + 4  # its short passes


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_replays_with_each_attention(attention, load, use_attention, replays, capture_at_once):
    use_attention(attention)
    with load(GPTQ, **spread(GPTQ, **FIVE_PAGES)) as model:
        assert_replays_are_right(model, replays, *expected(GPTQ.name))


@pytest.mark.parametrize(
    "name",
    ["gemma3", pytest.param("cohere", marks=quick), "phi3", "mixtral", "qwen2-moe", "qwen3-moe"],
)
def test_replays_in_each_kind_of_layer(name, load, real_kernels, replays, capture_at_once):
    folder = STORED / f"tiny-{name}-gptq4"
    with load(folder, **FIVE_PAGES) as model:
        assert_replays_are_right(model, replays, *stored_expected(folder.name))


@pytest.mark.parametrize("name", ["granite", "gemma2", "cohere"])
def test_replays_of_blocks_that_are_not_fused(
    name, load, real_kernels, replays, capture_at_once, tmp_path
):
    build(tmp_path, **BUILT_MODELS[name])
    expected_model = quantize(tmp_path, bits=8)
    with load(tmp_path, **FIVE_PAGES) as model:
        assert_replays_are_right(model, replays, IDS, reference.logits(expected_model, IDS))


@pytest.mark.parametrize("cause", ["float weights", "one linear's irregular groups"])
def test_linears_that_call_cublas_are_in_no_graph(cause, load, replays, capture_at_once, tmp_path):
    build(tmp_path)
    if cause != "float weights":
        quantize(tmp_path)
        edit_tensors(tmp_path, lambda t: t["model.layers.1.mlp.up_proj.g_idx"][:5].fill(1))
    with load(tmp_path, **FIVE_PAGES) as model:
        run_passes(model, 2, rows=1)
        assert not replays


@quick
def test_an_adapter_does_not_take_the_base_model_s_graphs(
    load, real_kernels, replays, capture_at_once
):
    name = next(iter(STORED_ADAPTERS))
    with load(GPTQ, lora={name: STORED / name}, **FIVE_PAGES) as model:
        assert_replays_are_right(model, replays, *expected(GPTQ.name))
        replays.clear()
        assert_right_every_way(model, *stored_expected(name), adapter=name)
        assert not replays


def test_exl2_is_captured_as_soon_as_its_kernel_has_timed_itself(load, real_kernels, replays):
    """The rarest shape is the MLP's last, of which two layers give 200 products in 100 passes."""
    ids, logits = expected(EXL2.name)
    with load(EXL2, gpu_split=[1], **FIVE_PAGES) as model:
        run_passes(model, 100, rows=1)
        assert not replays
        run_passes(model, 1, rows=1)
        assert replays
        assert_right_every_way(model, ids, logits)


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_the_graphs_between_attentions_serve_any_spans(attention, load, use_attention, replays):
    use_attention(attention)
    logits = reference.logits(reference.with_decoded_weights(GPTQ), IDS)
    with load(GPTQ, gpu_split=[1], **FIVE_PAGES) as model:
        for _ in range(4):
            backend_of(model).forward([Span([5] * 4, 0, [0], 0), Span([5] * 2, 0, [1], 0)])
        assert not replays
        spans = [Span(IDS[:count], 0, [count], count) for count in (3, 1, 2)]
        assert relative_error(backend_of(model).forward(spans), logits[[0, 1, 2, 0, 0, 1]]) < 0.01
        spans = [Span(IDS[3:8], 3, [3], 5), Span(IDS[1:2], 1, [1], 1)]
        assert relative_error(backend_of(model).forward(spans), logits[[3, 4, 5, 6, 7, 1]]) < 0.01
        assert len(replays) == 2 * 3


@pytest.mark.parametrize("cache_bits", [16, pytest.param(8, marks=quick)])
@pytest.mark.parametrize("window", [None, 250])
def test_one_graph_with_flash_attn_follows_a_sequence_past_its_window_and_its_page(
    window, cache_bits, load, use_attention, replays, capture_at_once, request, tmp_path
):
    from exlkit.backends.exllama.attention import flash_attn_version

    use_attention("flash-attn")
    if flash_attn_version() >= (2, 8, 4):
        pytest.skip("not run: this flash-attn cannot be in a graph")
    if cache_bits < 16:
        request.getfixturevalue("real_kernels")
    ids = random_ids(300)
    build(tmp_path, model_type="mistral", sliding_window=window)
    logits = reference.logits(quantize(tmp_path), ids)
    with load(
        tmp_path, gpu_split=[1], context=512, cache_tokens=1024, cache_bits=cache_bits
    ) as model:
        forward = backend_of(model).forward
        for pages in ([2, 0], [1, 3]):
            forward([Span(ids[:246], 0, pages, 0)])
            replays.clear()
            for at in range(246, 270, 2):
                found = forward([Span(ids[at : at + 2], at, pages, 2)])
                assert relative_error(found, logits[at : at + 2]) < 0.015
        assert len(replays) == 12


@pytest.mark.parametrize(("version", "graphs"), [("2.8.3.post2", 1), ("2.8.4+cu130", 3)])
def test_a_flash_attn_that_waits_for_the_gpu_stays_between_the_graphs(
    version, graphs, load, use_attention, pretend, replays, capture_at_once, monkeypatch
):
    use_attention("flash-attn")
    monkeypatch.setattr(pretend.flash, "__version__", version)
    with load(GPTQ, gpu_split=[1], **FIVE_PAGES) as model:
        run_passes(model, 2, rows=1)
        assert len(replays) == graphs
        assert_replays_are_right(model, replays, *expected(GPTQ.name))


def test_only_short_passes_are_captured_and_the_shapes_used_last_are_kept(
    load, replays, capture_at_once, monkeypatch
):
    monkeypatch.setattr("exlkit.backends.exllama.graphs._KEPT_SHAPES", 2)

    def is_replayed(rows):
        replays.clear()
        run_passes(model, 1, rows)
        return bool(replays)

    with load(GPTQ, gpu_split=[1], **FIVE_PAGES) as model:
        found = [(rows, is_replayed(rows)) for rows in (33, 33, 32, 1, 32, 2, 32, 1, 1)]
        assert [rows for rows, was_replayed in found if was_replayed] == [32, 32, 1]


def test_graphs_can_be_switched_off(load, replays, capture_at_once, monkeypatch):
    monkeypatch.setenv("EXLLAMA_NO_GRAPHS", "1")
    with load(GPTQ, **FIVE_PAGES) as model:
        assert_right_every_way(model, *expected(GPTQ.name))
        assert not replays


def fail_captures(monkeypatch, kind, message):
    capture_end = torch.cuda.CUDAGraph.capture_end

    def fail(graph):
        capture_end(graph)
        raise kind(message)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", fail)


def test_a_spoilt_capture_names_the_switch(load, pretend, capture_at_once, monkeypatch):
    fail_captures(monkeypatch, RuntimeError, "CUDA error: a previous error during capture")
    with load(GPTQ) as model, pytest.raises(exlkit.BackendError, match="EXLLAMA_NO_GRAPHS=1"):
        run_passes(model, 1, rows=1)


def test_a_capture_that_runs_out_of_memory_costs_no_pass(
    load, replays, capture_at_once, monkeypatch, caplog
):
    fail_captures(monkeypatch, torch.OutOfMemoryError, "CUDA out of memory.")
    with load(GPTQ, gpu_split=[1], **FIVE_PAGES) as model:
        assert_right_every_way(model, *expected(GPTQ.name))
        assert not replays and caplog.text.count("no memory for more CUDA graphs") == 1


def test_a_replayed_pass_still_finds_nan(load, replays, capture_at_once):
    with load(GPTQ, **FIVE_PAGES) as model:
        backend_of(model).forward([Span([5], 0, [page], 0) for page in (0, 1)])
        row = np.full((1, 128), np.nan, np.float32)
        spans = [Span([5], 0, [0], 1, embeddings=(np.array([0]), row)), Span([5], 0, [1], 1)]
        assert np.isnan(backend_of(model).forward(spans)).any(axis=1).tolist() == [True, False]
        assert replays


def test_a_model_captures_while_another_is_loaded_run_and_closed(load, replays, capture_at_once):
    def come_and_go():
        for _ in range(3):
            with exlkit.load(GPTQ, backend="exllamav2", **FIVE_PAGES) as other:
                assert_greedy(other, other.generate(IDS[:5], max_tokens=4, **GREEDY))

    with load(GPTQ, **FIVE_PAGES) as model, ThreadPoolExecutor(1) as pool:
        other_thread = pool.submit(come_and_go)
        for rows in range(6, 33):
            run_passes(model, 1, rows)
        assert_greedy(model, model.generate(IDS[:20], max_tokens=12, **GREEDY))
        other_thread.result()
        assert replays


def test_a_closing_model_destroys_no_graph_while_another_could_capture(
    load, pretend, capture_at_once, monkeypatch
):
    from exlkit.backends.exllama.devices import _one_at_a_time

    was_alone = []

    def destroy(graph):
        was_alone.append(_one_at_a_time._is_owned())

    with load(GPTQ, **FIVE_PAGES) as model:
        run_passes(model, 1, rows=1)
        monkeypatch.setattr(torch.cuda.CUDAGraph, "__del__", destroy, raising=False)
    assert was_alone and all(was_alone)


@pytest.mark.parametrize("in_inference_mode", [False, True])
@pytest.mark.parametrize("comes_first", [False, True])
def test_the_program_can_replay_random_numbers_of_its_own(
    comes_first, in_inference_mode, load, devices, replays, capture_at_once
):
    """Before torch 2.13, all graphs on a GPU share two tensors that the first of them makes."""
    if devices != "real":
        pytest.skip("it needs torch's own graphs")

    @torch.inference_mode(in_inference_mode)
    def replay_noise():
        graph, noise = torch.cuda.CUDAGraph(), torch.zeros(100, device="cuda:0")
        with torch.cuda.graph(graph):
            noise.uniform_(1, 2)
        graph.replay()
        assert noise.min().item() >= 1
        return graph

    with load(GPTQ, **FIVE_PAGES) as model:
        graph = replay_noise() if comes_first else None
        assert_replays_are_right(model, replays, *expected(GPTQ.name))
        graph = replay_noise()
        del graph
