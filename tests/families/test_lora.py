"""LoRA adapters on the CPU, against PEFT's logits and against merged weights."""

import numpy as np
import pytest
import reference
from family_models import BUILT_MODELS, STORED, STORED_ADAPTERS, stored_expected, write_adapter
from helpers import CHECKPOINTS, EXL2, GPTQ, random_ids, relative_error

import exlkit

IDS = random_ids(40)
NAMED = {name: STORED / name for name in STORED_ADAPTERS}


@pytest.mark.parametrize("name", STORED_ADAPTERS)
def test_a_stored_adapter_as_one_prompt_and_token_by_token(name):
    ids, expected = stored_expected(name)
    with exlkit.load(GPTQ, lora=STORED / name) as model:
        steps = np.concatenate([model.logits(ids[: end + 1], last=1) for end in range(len(ids))])
        whole = model.logits(ids)
    assert relative_error(whole, expected) < 0.015
    assert np.array_equal(steps, whole)


def test_a_cached_prefix_is_never_shared_between_adapters():
    ids, _ = stored_expected(STORED_ADAPTERS[0])
    with exlkit.load(GPTQ) as base:
        wanted = {None: base.logits(ids)[-1:]}
    for name, folder in NAMED.items():
        with exlkit.load(GPTQ, lora=folder) as alone:
            wanted[name] = alone.logits(ids)[-1:]
            assert relative_error(wanted[name], wanted[None]) > 0.04
    with exlkit.load(GPTQ, lora=NAMED) as model:
        for name in [*wanted, *wanted]:
            assert np.array_equal(model.logits(ids, last=1, adapter=name), wanted[name])


def test_adapters_mixed_in_one_batch_give_what_each_gives_alone():
    adapters = [STORED_ADAPTERS[0], None, STORED_ADAPTERS[1], STORED_ADAPTERS[0], None]
    prompts = [random_ids(4 + 9 * seed, seed) for seed in range(5)]
    shared = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 2}
    options = [exlkit.Options(adapter=adapter, **shared) for adapter in adapters]
    with exlkit.load(GPTQ, lora=NAMED, cache_tokens=2048, reuse_prefix=False) as model:
        alone = [
            model.generate(*request).logprobs for request in zip(prompts, options, strict=True)
        ]
        for size in range(2, 6):
            results = model.generate_many(prompts[:size], options[:size])
            assert [result.logprobs for result in results] == alone[:size]


@pytest.mark.parametrize("base", [EXL2, *CHECKPOINTS.glob("*awq*/")], ids=lambda path: path.name)
def test_an_adapter_over_another_format(base, tmp_path):
    merged = reference.with_decoded_weights(base)
    adapter = write_adapter(tmp_path / "adapter", merged)
    with exlkit.load(base, lora=adapter) as model:
        assert relative_error(model.logits(IDS), reference.logits(merged, IDS)) < 0.015


# These have fused linears, norms on a block's output, parallel blocks, a scaled residual, an
# ungated MLP and a shared expert.
@pytest.mark.parametrize("name", ["phi3", "glm4", "cohere", "granite", "starcoder2", "qwen2_moe"])
def test_an_adapter_over_another_family(name, tmp_path):
    merged = reference.build(tmp_path / "base", **BUILT_MODELS[name])
    unadapted = reference.logits(merged, IDS)
    adapter = write_adapter(tmp_path / "adapter", merged)
    expected = reference.logits(merged, IDS)
    assert relative_error(unadapted, expected) > 0.05
    with exlkit.load(tmp_path / "base", lora=adapter, context=256) as model:
        assert relative_error(model.logits(IDS), expected) < 0.003
