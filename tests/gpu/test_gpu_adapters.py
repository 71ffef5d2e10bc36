"""LoRA adapters on the GPUs, against PEFT's logits and against merged weights."""

import numpy as np
import pytest
import reference
from checks import FIVE_PAGES, GREEDY, TOLERANCE, assert_right_every_way, build, quantize, spread
from family_models import BUILT_MODELS, STORED, STORED_ADAPTERS, stored_expected, write_adapter
from helpers import EXL2, GPTQ, backend_of, copy_of, random_ids, relative_error

from exlkit.backends.protocol import Span

pytestmark = pytest.mark.usefixtures("real_kernels")
IDS = random_ids(40)
BOTH = {name: STORED / name for name in STORED_ADAPTERS}


@pytest.mark.quick
@pytest.mark.parametrize("name", STORED_ADAPTERS)
def test_a_stored_adapter(name, load):
    with load(GPTQ, **spread(GPTQ, lora=BOTH, **FIVE_PAGES)) as model:
        assert_right_every_way(model, *stored_expected(name), adapter=name)


@pytest.mark.quick
def test_adapters_and_the_base_model_in_one_pass(load):
    cases = {name: stored_expected(name) for name in STORED_ADAPTERS}
    cases[None] = IDS, reference.logits(reference.with_decoded_weights(GPTQ), IDS)
    with load(GPTQ, lora=BOTH, **FIVE_PAGES) as model:
        for starts, lengths in [((0, 0, 0), (20, 9, 14)), ((20, 9, 14), (1, 1, 1))]:
            spans, rows = [], []
            for page, (name, (ids, logits)) in enumerate(cases.items()):
                own = slice(starts[page], starts[page] + lengths[page])
                spans.append(Span(ids[own], own.start, [page], lengths[page], adapter=name))
                rows.append(logits[own])
            found = np.split(backend_of(model).forward(spans), np.cumsum(lengths)[:-1])
            assert max(map(relative_error, found, rows)) < TOLERANCE


def test_requests_choose_their_adapters_and_share_no_pages(load):
    with load(GPTQ, lora=BOTH, **FIVE_PAGES) as model:
        for name in STORED_ADAPTERS:
            ids, logits = stored_expected(name)
            result = model.generate(ids, adapter=name, max_tokens=1, **GREEDY)
            assert result.metrics.cached_tokens == 0
            assert logits[-1].max() - logits[-1, result.token_ids[0]] < 0.05


def test_an_adapter_over_exl2_whose_inner_columns_are_permuted(load, tmp_path):
    expected_model = reference.with_decoded_weights(EXL2)
    adapter = write_adapter(tmp_path / "adapter", expected_model)
    with load(copy_of(EXL2, tmp_path), lora=adapter, **FIVE_PAGES) as model:
        assert_right_every_way(model, IDS, reference.logits(expected_model, IDS), adapter="default")


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        pytest.param("gemma2", 4, marks=pytest.mark.quick),  # norms after the adapted linears
        ("cohere", 4),  # parallel blocks
        ("granite", 4),  # scaled outputs
        ("phi3", 4),  # fused linears
        ("starcoder2", 4),  # no gate
        ("qwen2_moe", 4),  # a shared expert
        ("granite", 8),
    ],
)
def test_an_adapter_in_each_kind_of_block(name, bits, load, tmp_path):
    folder = tmp_path / "model"
    build(folder, **BUILT_MODELS[name])
    expected_model = quantize(folder, bits)
    base_logits = reference.logits(expected_model, IDS)
    adapter = write_adapter(tmp_path / "adapter", expected_model)
    adapted_logits = reference.logits(expected_model, IDS)
    assert relative_error(base_logits, adapted_logits) > 10 * TOLERANCE
    with load(folder, lora=adapter, **FIVE_PAGES) as model:
        assert_right_every_way(model, IDS, adapted_logits, adapter="default")
