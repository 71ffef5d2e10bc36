import numpy as np
import pytest
import torch
from transformers.generation import logits_process as theirs

from exlkit import ExlkitError, Options
from exlkit.generation.sampler import Sampler

NONE = np.array([], np.intp)


def draws(logits, count, prompt=(), banned=NONE, **options):
    sampler = Sampler(Options(**{"seed": 0} | options), prompt, banned)
    return [sampler.sample(np.array(logits, np.float32)) for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 1.3, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "typical_p": 0.5},
        {"temperature": 2.0, "top_k": 50, "typical_p": 0.9},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(options):
    logits = np.random.default_rng(0).normal(0, 3, 1300).astype(np.float32)
    scores = torch.tensor(logits)[None] / options["temperature"]
    warpers = {
        "top_k": theirs.TopKLogitsWarper,
        "top_p": theirs.TopPLogitsWarper,
        "min_p": theirs.MinPLogitsWarper,
        "typical_p": theirs.TypicalLogitsWarper,
    }
    for name in filter(options.__contains__, warpers):
        scores = warpers[name](options[name])(None, scores)
    wanted = 4000 * scores.softmax(-1)[0].numpy()
    counts = np.bincount(draws(logits, 4000, **options), minlength=len(logits))
    assert not counts[wanted == 0].any()
    assert (np.abs(counts - wanted) <= 4 * np.sqrt(wanted) + 2).all()


def test_a_flat_tail_counts_towards_top_p():
    """Half of the mass is in 100,000 tokens, each far too small to look at first."""
    logits = np.full(100_001, -np.log(100_000), np.float32)
    logits[0] = 0
    found = np.array(draws(logits, 150, temperature=1, top_p=0.75))
    assert 0.55 < (found == 0).mean() < 0.8 and 40_000 < found.max() < 50_100


@pytest.mark.parametrize("mean", [-4, 2])
def test_repetition_penalty_is_that_of_transformers(mean):
    logits = np.random.default_rng(0).normal(mean, 1, 12).astype(np.float32)
    history, penalty = [int(logits.argmax()), 3], theirs.RepetitionPenaltyLogitsProcessor(3.0)
    for _ in range(10):
        history.append(int(penalty(torch.tensor([history]), torch.tensor(logits)[None]).argmax()))
    assert len(set(history[2:])) > 5
    assert draws(logits, 10, history[:2], temperature=0, repetition_penalty=3) == history[2:]


def test_presence_and_frequency_count_the_reply_only():
    logits, options = [3.0, 2.1, 0.5], {"prompt": [0, 0, 0], "temperature": 0}
    assert draws(logits, 4, presence_penalty=1, **options) == [0, 1, 0, 0]
    assert draws(logits, 6, frequency_penalty=1, **options) == [0, 1, 0, 1, 0, 2]


def distribution(logits, prompt=(), breakers=(), spared=(), **options):
    exact = {"temperature": 1, "logprobs": len(logits), "logprobs_after_sampling": True}
    sampler = Sampler(Options(**exact | options), prompt, NONE, breakers, spared)
    sampler.sample(np.array(logits, np.float32))
    return np.exp([sampler.logprob.top.get(token, -np.inf) for token in range(len(logits))])


def test_xtc_leaves_the_least_of_the_top_choices():
    logits = np.log([0.4, 0.3, 0.2, 0.06, 0.04])
    without = np.array([0, 0, 0.2, 0.06, 0.04]) / 0.3
    np.testing.assert_allclose(distribution(logits, xtc_probability=1), without, 1e-5)
    mixed = 0.25 * without + 0.75 * np.exp(logits)
    np.testing.assert_allclose(distribution(logits, xtc_probability=0.25), mixed, 1e-5)
    assert distribution(logits, spared={0}, xtc_probability=1)[:2] == pytest.approx([4 / 7, 0])
    assert distribution(logits, xtc_probability=1, xtc_threshold=0.35)[0] == pytest.approx(0.4)


def test_dry_against_its_definition():
    rng = np.random.default_rng(0)
    for _ in range(200):
        prompt, reach = rng.choice(4, 30, p=[0.45, 0.4, 0.1, 0.05]).tolist(), rng.choice([0, 12])
        seen, penalties = prompt[-reach:], np.zeros(4)
        for end in range(1, len(seen)):
            lengths = [n for n in range(2, end + 1) if seen[end - n : end] == seen[-n:]]
            for n in [n for n in lengths if 3 not in seen[end - n : end + 1]]:
                penalties[seen[end]] = max(penalties[seen[end]], 0.1 * 1.2 ** (n - 2))
        options = {"dry_multiplier": 0.1, "dry_base": 1.2, "dry_range": reach}
        wanted = np.exp(-penalties) / np.exp(-penalties).sum()
        np.testing.assert_allclose(distribution(np.zeros(4), prompt, {3}, **options), wanted, 1e-4)


def test_a_token_that_is_taken_back_is_no_longer_penalised():
    options = {"repetition_penalty": 2, "frequency_penalty": 1, "dry_multiplier": 1}
    penalties = Sampler(Options(**options), [1, 2, 3, 1], NONE).penalties
    before, after = np.ones((2, 5), np.float32)
    penalties.apply(before)
    for change, token in [
        (penalties.push, 2),
        (penalties.push, 4),
        (penalties.pop, 4),
        (penalties.pop, 2),
    ]:
        change(token)
    penalties.apply(after)
    assert before.tolist() == after.tolist() == [1, 0.5, 0.5, 0.5, 1]


def test_bias_and_bans():
    assert draws([1, 2, 3], 1, temperature=0, logit_bias={"0": 2.5}) == [0]
    bias, banned = {2: -np.inf, 1: 100}, np.array([1])
    assert set(draws([1, 2, 3, 1], 50, banned=banned, temperature=1000, logit_bias=bias)) == {0, 3}
    with pytest.raises(ExlkitError, match="bans them all"):
        draws([1], 1, logit_bias={0: -np.inf})


def test_seeds():
    def run(seed):
        return tuple(draws(np.zeros(100), 20, temperature=1, seed=seed))

    assert run(5) == run(5)
    assert len({run(5), run(-5), run(0), run(None), run(None)}) == 5


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_an_error(value, temperature):
    with pytest.raises(ExlkitError, match="logits hold"):
        draws([1, value, 3], 1, temperature=temperature)
