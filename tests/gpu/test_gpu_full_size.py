"""What tiny models cannot show: real widths, races between thread blocks, and real memory.

Pretend devices run these on the tiny shape, which only keeps the tests themselves working.
"""

import shutil

import numpy as np
import pytest
import reference
import torch
from checks import FIVE_PAGES, GREEDY, assert_right_every_way
from helpers import backend_of, random_ids
from one_linear import on_gpu

import exlkit
from exlkit.backends.protocol import Span
from exlkit.checkpoint.folder import Checkpoint
from kernels_bench.shapes import SHAPES
from kernels_bench.synthetic import write_random_model

MIB = 1 << 20


@pytest.fixture(
    scope="module",
    params=[("gptq", 4), ("exl2", 4), ("gptq", 8)],
    ids=lambda param: f"{param[0]}{param[1]}",
)
def folder(request, devices, tmp_path_factory):
    """Two layers of random weights, as wide as Llama 3 8B's."""
    wide = SHAPES["llama-3-8b"] | {"num_hidden_layers": 2, "vocab_size": 32000}
    target = tmp_path_factory.mktemp("wide") / "model"
    write_random_model(target, wide if devices == "real" else SHAPES["tiny"], *request.param)
    yield target
    shutil.rmtree(target)


def test_real_widths_agree_with_transformers(folder, load):
    ids = random_ids(40)
    expected = reference.logits(reference.with_decoded_weights(folder), ids)
    with load(folder, **FIVE_PAGES) as model:
        assert_right_every_way(model, ids, expected)


@pytest.mark.parametrize("projection", ["q_proj", "k_proj"])
@pytest.mark.parametrize("rows", [1, 8])
def test_no_product_loses_a_partial_sum(rows, projection, folder, devices):
    """One thread block clears a product while the others add to it, and nothing orders them.

    A block that came too early would lose 32 of 4,096 inputs or more, which is 9% of an output.
    All blocks of a narrow matrix start at once, which makes that likelier.
    """
    weights, name = Checkpoint(folder).weights, f"model.layers.0.self_attn.{projection}"
    shape = rows, weights.linears[name].inputs
    inputs = np.random.default_rng(0).normal(size=shape).astype(np.float16)
    exact = inputs.astype(np.float32) @ weights.decode(name).T
    multiply, _ = on_gpu(weights, name)
    products = multiply(*[inputs] * (3000 if devices == "real" else 2))
    errors = [np.abs(product - exact).max() / exact.std() for product in products]
    print(f"median {np.median(errors):.4f}, largest {max(errors):.4f}")  # pytest -rP shows it
    assert max(errors) < 0.09


def test_torch_keeps_no_more_than_the_plan_while_passes_grow(folder, load, devices, use_attention):
    """On falling pages, each chunk gathers more keys than the one before."""
    use_attention("torch attention")
    context, chunk = (32768, 1024) if devices == "real" else (512, 256)
    pages = range(context // 256 - 1, -1, -1)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(0)
    with load(folder, context=context, gpu_split=[1000]) as model:
        (share,) = model.info.gpu_plan
        for index, start in enumerate(range(0, context, chunk)):
            backend_of(model).forward([Span(random_ids(chunk), start, pages, 4 * index + 1)])
        assert torch.cuda.memory_reserved(0) - before < share.total_bytes + 256 * MIB


def test_torch_holds_one_working_block_and_gives_it_back(folder, devices):
    """This does without `load`, whose count of the memory frees cuBLAS's workspaces."""
    context = 131072 if devices == "real" else 512
    settings = {"backend": "exllamav2", "gpu_split": [1000]}
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(0)
    with exlkit.load(folder, context=context, **settings) as model:
        (share,) = model.info.gpu_plan
        with exlkit.load(folder, context=512, **settings) as other:
            for one in (model, other):
                one.generate([5, 6], max_tokens=2)
        model.generate([5, 6], max_tokens=2)
        assert torch.cuda.memory_reserved(0) - before < share.total_bytes + 256 * MIB
    assert torch.cuda.memory_reserved(0) - before < 256 * MIB


def test_a_model_runs_on_a_gpu_that_has_only_the_planned_memory(folder, load, devices):
    from exlkit.backends.exllama.backend import RESERVE_BYTES

    context, streams = (8192, 32) if devices == "real" else (512, 2)
    settings = {"context": context, "gpu_split": [1000]}  # the first GPU alone, with all it has
    (share,) = exlkit.inspect(folder, **settings).gpu_plan
    torch.cuda.empty_cache()
    spare = torch.cuda.mem_get_info(0)[0] - share.total_bytes - RESERVE_BYTES
    # The driver hands out memory in steps of 2 MiB.
    ballast = torch.empty(spare - 4 * MIB, dtype=torch.uint8, device="cuda:0")
    try:
        with load(folder, **settings) as model:
            assert model.info.gpu_plan[0].budget_bytes < share.total_bytes + 8 * MIB
            assert np.isfinite(model.logits(random_ids(context), last=200)).all()
            prompts = [random_ids(100 + seed, seed) for seed in range(streams)]
            results = model.generate_many(prompts, max_tokens=3, **GREEDY)
            assert [len(result.token_ids) for result in results] == [3] * streams
            print(f"{torch.cuda.mem_get_info(0)[0] // MIB} MiB of the reserve are left")
    finally:
        del ballast
        torch.cuda.empty_cache()
