"""Confirms the record of exllamav2's sampler that tests/compat checks ours against."""

from types import SimpleNamespace

import pytest
import torch
from helpers import case_name, cases
from sampler_cases import PLAIN, TOP_TOKENS, VOCAB, assert_as_recorded


def exllamav2_sampler(changes):
    from exllamav2.generator import ExLlamaV2Sampler

    settings = ExLlamaV2Sampler.Settings(**PLAIN | changes)
    tokenizer = SimpleNamespace(get_vocab_size=lambda: VOCAB)

    def sample(token_ids, logits, generator):
        rows, ids = torch.from_numpy(logits)[None, None], torch.tensor([token_ids])
        # Given top tokens to return, it sorts only those, and skew would act on a partial order.
        token, _, top, probability, _ = ExLlamaV2Sampler.sample(
            rows, settings, ids, generator.random(), tokenizer, return_top_tokens=VOCAB
        )
        return token.item(), probability.item(), top.flatten()[:TOP_TOKENS].tolist()

    return sample


@pytest.mark.parametrize("case", cases("exllamav2-sampler"), ids=case_name)
@pytest.mark.quick
def test_the_record_is_what_exllamav2_gives(case, pytestconfig, devices):
    if devices != "real" and not pytestconfig.getoption("--kernels"):
        pytest.skip("it needs exllamav2's own extension: make kernel-check")
    assert_as_recorded(case, exllamav2_sampler(case["settings"]))
