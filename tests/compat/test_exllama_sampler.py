import random

import numpy as np
import pytest
from helpers import case_name, cases
from sampler_cases import PLAIN, TOP_TOKENS, VOCAB, assert_as_recorded

from exlkit import RequestError
from exlkit.compat import DynamicGenerator, DynamicJob, Settings, StreamingGenerator
from exlkit.compat.sampler import ExllamaSampler

CASES = cases("exllamav2-sampler")
# This needs exllamav2's sampler, and changes no probability.
ALL_OF_THE_RANGE = {"token_repetition_range": 10_000}


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_the_tokens_and_probabilities_are_exllamav2s(case):
    settings = Settings(**PLAIN | case["settings"])
    sampler = ExllamaSampler(settings, np.zeros(VOCAB, np.float32), random.Random(0))

    def sample(token_ids, logits, _):
        draw = sampler.sample(token_ids, logits)
        top = draw.distribution.sorted().probabilities[:TOP_TOKENS]
        return draw.token, draw.probability, top

    assert_as_recorded(case, sample)


def first_step(model, settings):
    generator = DynamicGenerator(model)
    prompt = [[70, 71, 72, 73, 70, 71, 72]]
    generator.enqueue(DynamicJob(prompt, 1, gen_settings=settings, return_top_tokens=20))
    while not (results := generator.iterate())[-1]["eos"]:
        pass
    return results[-1]


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_a_job_samples_with_these_settings(case, model):
    settings = Settings(**PLAIN | case["settings"])
    generator = DynamicGenerator(model)
    ids = generator.tokenizer.encode("The value")[0].tolist()
    sampler = ExllamaSampler(settings, np.zeros(512, np.float32), random.Random(7))
    for _ in range(8):
        ids.append(sampler.sample(ids, model.logits(ids, last=1)[0]).token)
    text = generator.generate("The value", 8, seed=7, gen_settings=settings)
    assert text == model.tokenizer.decode(ids)


@pytest.mark.parametrize(
    "shared",
    [
        {"top_k": 30, "top_p": 0.7, "min_p": 0.3},
        {"top_k": 30, "top_p": 0, "typical": 0.5},
        {"top_k": 5, "xtc_probability": 0.6, "xtc_threshold": 0.15},
        {"top_k": 0, "dry_multiplier": 3.0, "token_bias": np.eye(512)[73] * 4},
        {"token_presence_penalty": -3.0, "token_frequency_penalty": -0.5, "temperature": 2},
    ],
)
def test_a_setting_means_the_same_to_both_samplers(shared, model):
    own = first_step(model, Settings(**shared))
    other = first_step(model, Settings(**shared, **ALL_OF_THE_RANGE))
    assert own["top_k_tokens"].tolist() == other["top_k_tokens"].tolist()
    np.testing.assert_allclose(own["top_k_probs"], other["top_k_probs"], atol=1e-4)


def test_the_values_that_mean_off_change_nothing(model):
    generate = DynamicGenerator(model).generate
    off = Settings(tfs=1.0, min_temp=0.7, max_temp=0.7)
    assert generate("The", 20, seed=1, gen_settings=off) == generate("The", 20, seed=1)


def test_mirostat_keeps_its_state_in_the_settings(model):
    generator, settings = StreamingGenerator(model), Settings(mirostat=True, mirostat_tau=3)
    generator.set_stop_conditions([2])
    generator.begin_stream_ex([[5]], settings, return_probabilities=True)
    settings.disallow_tokens(generator.tokenizer, range(3, 259))  # whole characters only
    mu = 6.0
    for _ in range(10):
        (probability,) = generator.stream_ex(ban_tokens=[2])["probs"][0].tolist()
        mu += 0.1 * (3 + np.log2(probability))
        assert settings.mirostat_mu == [pytest.approx(mu, abs=1e-4)]


@pytest.mark.parametrize(
    "setting",
    [{"cfg_scale": 1.5}, {"dry_max_ngram": 5}, {"temprature": 1}, {"top_a": -1}, {"skew": "1"}],
)
def test_a_setting_that_is_unimplemented_or_wrong_raises(model, setting):
    settings = Settings()
    vars(settings).update(setting)
    with pytest.raises(RequestError, match=next(iter(setting))):
        StreamingGenerator(model).begin_stream([[5]], settings)
    with pytest.raises(RequestError, match=next(iter(setting))):
        DynamicGenerator(model).enqueue(DynamicJob([[5]], 1, gen_settings=settings))
