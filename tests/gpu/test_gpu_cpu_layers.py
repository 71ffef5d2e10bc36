"""The first layers on the CPU, and the rest on the GPUs."""

import pytest
import reference
from checks import FIVE_PAGES, GREEDY, assert_greedy, assert_right_every_way
from family_models import STORED, stored_expected
from helpers import EXL2, GPTQ, backend_of, expected, random_ids, relative_error

import exlkit
from exlkit.backends.protocol import Span

TOLERANCE = 0.015  # the CPU rounds its activations to 8 bits


@pytest.mark.parametrize("layers", [pytest.param(1, marks=pytest.mark.quick), 2])
@pytest.mark.parametrize("folder", [GPTQ, EXL2], ids=["gptq", "exl2"])
def test_every_position_of_the_boundary(folder, layers, load):
    with load(folder, cpu_layers=layers, **FIVE_PAGES) as model:
        (share,) = model.info.gpu_plan
        assert (model.info.cpu_layers, share.first_layer, share.layers) == (
            layers,
            layers,
            2 - layers,
        )
        assert f"after {layers} of 2 layers on cpu" in model.backend
        assert_right_every_way(model, *expected(folder.name), TOLERANCE)


@pytest.mark.parametrize("name", ["tiny-gemma3-gptq4", "tiny-qwen2-moe-gptq4"])
def test_every_position_in_other_families(name, load, real_kernels):
    for layers in range(1, exlkit.inspect(STORED / name).layers + 1):
        with load(STORED / name, cpu_layers=layers, **FIVE_PAGES) as model:
            assert_right_every_way(model, *stored_expected(name), TOLERANCE)


def test_with_an_adapter_and_tensor_parallelism(load, two_gpus, real_kernels, use_attention):
    use_attention("flash-attn")
    name = "tiny-llama-lora-rslora-patterns"
    settings = {"cpu_layers": 1, "tensor_parallel": True, "lora": {"tuned": STORED / name}}
    with load(GPTQ, **settings, **FIVE_PAGES) as model:
        assert_right_every_way(model, *stored_expected(name), TOLERANCE, adapter="tuned")
        assert_right_every_way(model, *expected(GPTQ.name), TOLERANCE)


def test_passes_longer_than_the_cpu_takes_on_scattered_pages(load):
    first, second = random_ids(400, seed=1), random_ids(200, seed=2)
    expected_model = reference.with_decoded_weights(GPTQ)
    first_logits = reference.logits(expected_model, first)
    with load(GPTQ, cpu_layers=1, context=512, cache_tokens=1024) as model:
        backend = backend_of(model)
        found = backend.forward([Span(second, 0, [1], 2), Span(first, 0, [3, 0], 3)])
        assert relative_error(found[:2], reference.logits(expected_model, second)[-2:]) < TOLERANCE
        assert relative_error(found[2:], first_logits[-3:]) < TOLERANCE
        backend.copy(0, 2, 70)
        found = backend.forward([Span(first[326:327], 326, [3, 2], 1)])
        assert relative_error(found, first_logits[326:327]) < TOLERANCE


def test_batches_the_prefix_cache_and_drafts_go_on_working(load):
    prompts = [random_ids(length) for length in (100, 7, 30)]
    with load(GPTQ, cpu_layers=1, draft_model=GPTQ, **FIVE_PAGES) as model:
        results = model.generate_many(prompts, max_tokens=6, **GREEDY)
        results.append(model.generate([*prompts[0][:90], 5], max_tokens=12, **GREEDY))
        assert results[-1].metrics.cached_tokens == 90 and results[-1].metrics.accepted_tokens
        for result in results:
            assert_greedy(model, result, slack=0.1)
