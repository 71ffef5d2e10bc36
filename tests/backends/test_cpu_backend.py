"""What the CPU backend adds to its kernels: the 8-bit cache, the embedding file, and scaling."""

import os

import numpy as np
import pytest
import reference
from family_models import STORED
from helpers import (
    GPTQ,
    backend_of,
    copy_of,
    edit_json,
    edit_tensors,
    random_ids,
    relative_error,
)

import exlkit
from exlkit.backends.cpu.backend import CpuBackend
from exlkit.backends.protocol import Span
from exlkit.checkpoint.folder import Checkpoint
from kernels_bench.scaling import trace_layer, write_one_layer


def start(folder, threads=2, **options):
    checkpoint = Checkpoint(folder)
    frequencies = [rope.frequencies(320) for rope in checkpoint.ropes]
    defaults = {"adapters": {}, "cache_bits": 16, "quantize_head": False, "progress": False}
    return CpuBackend(
        checkpoint, frequencies, cache_tokens=320, threads=threads, **defaults | options
    )


def test_the_8_bit_cache_is_about_half_the_size_and_close():
    ids = random_ids(200)
    with exlkit.load(GPTQ, context=256) as wide:
        wanted = wide.logits(ids)
        wide_bytes = backend_of(wide).cache_bytes
    with exlkit.load(GPTQ, context=256, cache_bits=8, backend="cpu") as narrow:
        assert 0 < relative_error(narrow.logits(ids), wanted) < 0.015
        assert backend_of(narrow).cache_bytes <= 0.57 * wide_bytes


@pytest.mark.parametrize("bits", [6, 4])
def test_narrower_caches_need_a_gpu(bits):
    with pytest.raises(exlkit.ExlkitError, match="cache_bits"):
        exlkit.load(GPTQ, cache_bits=bits, backend="cpu")


@pytest.mark.parametrize("cache_bits", [16, 8])
@pytest.mark.parametrize("folder", [GPTQ, STORED / "tiny-qwen2-moe-gptq4"], ids=["dense", "moe"])
def test_a_token_is_the_same_on_any_number_of_threads(folder, cache_bits):
    ids = random_ids(256)
    pages = range(5)
    wanted = start(folder, 1, cache_bits=cache_bits).forward([Span(ids, 0, pages, 1)])
    for threads in (2, 7):
        backend = start(folder, threads, cache_bits=cache_bits)
        backend.forward([Span(ids[:-1], 0, pages, 0)])
        assert np.array_equal(backend.forward([Span(ids[-1:], 255, pages, 1)]), wanted)


def test_hidden_states_are_what_the_head_reads():
    checkpoint = Checkpoint(GPTQ)
    decoder = checkpoint.decoder
    spans = [Span(random_ids(9), 0, [0], 9), Span(random_ids(4, seed=1), 0, [1], 4)]
    hidden = start(GPTQ, layers=len(decoder.layers)).hidden_states(spans)
    hidden /= np.sqrt((hidden**2).mean(axis=1, keepdims=True) + decoder.final_norm.epsilon)
    hidden *= checkpoint.weights.norm_gain(decoder.final_norm)
    logits = hidden @ checkpoint.weights.decode(decoder.head.name).T
    assert relative_error(start(GPTQ).forward(spans), logits) < 1e-5


def test_a_tied_embedding_notices_that_its_file_was_overwritten(tmp_path):
    folder = copy_of(STORED / "tiny-gemma2-gptq4", tmp_path)
    path = folder / "model.safetensors"
    os.utime(path, (0, 0))
    backend = start(folder)
    spans = [Span([5, 6], 0, [0], 1)]
    backend.forward(spans)
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(exlkit.BackendError, match="has changed since it was loaded"):
        backend.forward(spans)


def test_a_tied_embedding_outlives_its_file(tmp_path):
    folder = copy_of(STORED / "tiny-gemma2-gptq4", tmp_path)
    backend = start(folder)
    spans = [Span([5, 6], 0, [0], 1)]
    wanted = backend.forward(spans)
    (folder / "model.safetensors").unlink()
    assert np.array_equal(backend.forward(spans), wanted)


def test_biases_and_float_weights_follow_the_order_of_the_down_projection(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    weights = Checkpoint(GPTQ).weights
    rng = np.random.default_rng(0)
    gate = "model.layers.0.mlp.gate_proj"

    def change(tensors):
        for name in [name for name in tensors if name.startswith(gate)]:
            del tensors[name]
        tensors[f"{gate}.weight"] = weights.decode(gate).astype(np.float16)
        for name in [name for name in weights.linears if ".mlp." in name]:
            outputs = len(weights.decode(name))
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, outputs).astype(np.float16)

    edit_tensors(folder, change)
    edit_json(folder / "config.json", mlp_bias=True)
    assert (np.diff(weights.read("model.layers.0.mlp.down_proj").inputs) < 0).any()
    ids = random_ids(24)
    expected = reference.logits(reference.with_decoded_weights(folder), ids)
    with exlkit.load(folder) as model:
        assert relative_error(model.logits(ids), expected) < 0.015


def test_a_token_reads_only_the_experts_that_it_chose():
    backend = start(STORED / "tiny-qwen3-moe-gptq4", layers=1)
    mixture = Checkpoint(STORED / "tiny-qwen3-moe-gptq4").decoder.layers[0].mlp

    def tasks_of_last_product(tokens):
        backend.runtime.start_trace()
        backend.hidden_states([Span(tokens, 0, [0], 0)])
        return [tasks for name, tasks, _ in backend.runtime.stop_trace() if name == "matmul"][-1]

    # These experts are so small that each one's product is a single task, for all of its rows.
    assert tasks_of_last_product([7]) == mixture.top_k
    assert tasks_of_last_product(random_ids(32)) == len(mixture.experts)


def test_one_stream_has_work_for_64_threads(tmp_path):
    write_one_layer(tmp_path / "model", "tinyllama-1.1b")
    stages = trace_layer(tmp_path / "model", threads=64, depth=2047)
    assert sum(stage.tasks > 1 for stage in stages) <= 5
    heavy = [stage for stage in stages if stage.name in ("matmul", "attend")]
    assert len(heavy) == 5
    assert all(stage.tasks >= 64 and stage.least_bytes >= 16 << 10 for stage in heavy)
