"""The native sampler draws the tokens that NumPy draws, and that the first release drew."""

import sys

import numpy as np
import pytest
from helpers import GPTQ, ROOT, read_json

import exlkit
from exlkit import BackendError, Options, RequestError
from exlkit.backends.cpu._native import instruction_sets
from exlkit.backends.cpu.machine import start_runtime
from exlkit.generation import sampler as sampler_module
from exlkit.generation.sampler import Sampler, native_sampler, sample_rows

NO_BANS = np.array([], np.intp)
RELEASED = read_json(ROOT / "tests/data/released/seeded-tokens.json")


def new_sampler(**options):
    return Sampler(Options(**{"seed": 0, "temperature": 1} | options), [], NO_BANS)


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setitem(sys.modules, "exlkit.backends.cpu._native", None)
    native_sampler.cache_clear()
    yield
    native_sampler.cache_clear()


@pytest.fixture(params=instruction_sets())
def each_isa(request, monkeypatch):
    monkeypatch.setenv("EXLKIT_ISA", request.param)
    native_sampler.cache_clear()
    yield
    native_sampler.cache_clear()


def draw_like_the_release(case):
    rows = np.random.RandomState(0).normal(0, case["spread"], (len(case["tokens"]), 5000))
    sampler = new_sampler(**case["options"])
    return [sampler.sample(row) for row in rows.astype(np.float32)]


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: str(case["options"]))
def test_a_seed_gives_the_tokens_that_it_gave_in_the_first_release(each_isa, case):
    assert native_sampler() is not None
    assert draw_like_the_release(case) == case["tokens"]


def test_without_a_compiler_a_seed_gives_the_same_tokens(no_compiler):
    assert native_sampler() is None
    for case in RELEASED:
        assert draw_like_the_release(case) == case["tokens"]


def random_row(rng):
    """Rows of awkward lengths, with ties and masked tokens."""
    logits = rng.normal(rng.choice([-50, 0, 20]), rng.choice([0.1, 3, 30]), rng.choice(SIZES))
    if rng.random() < 0.3:
        logits = logits.round()
    if rng.random() < 0.3:
        logits[1:][rng.random(len(logits) - 1) < 0.9] = -np.inf
    return rng.permutation(logits).astype(np.float32)


SIZES = [1, 2, 127, 128, 129, 503, 4096]
OPTION_VALUES = {
    "temperature": [0, 1e-5, 0.3, 1, 1, 5, 1000],
    "top_k": [0, 0, 0, 1, 5, 100, 10**12],
    "top_p": [0, 0.313, 0.913, 0.9993, 1, 1],
    "min_p": [0, 0, 0.05, 1],
}


def test_it_draws_what_numpy_draws(each_isa):
    rng = np.random.default_rng(0)
    for seed in range(1500):
        logits = random_row(rng)
        options = {
            name: values[rng.integers(len(values))] for name, values in OPTION_VALUES.items()
        }
        native, in_numpy = new_sampler(seed=seed, **options), new_sampler(seed=seed, **options)
        row = native.prepare(logits.copy())
        sample_rows([row])
        assert row.token == in_numpy.finish(in_numpy.prepare(logits)), (seed, options)


@pytest.mark.parametrize("top_p", [0.5, 0.95, 0.999])
def test_top_p_counts_a_long_tail_to_within_its_tolerance(each_isa, top_p):
    """The likely tokens come first and in order, so the last quantile draws the nucleus's last.

    A flat tail is the worst case, since all of it is counted or none.
    """
    head = np.log(0.9995) * np.arange(20_000)
    for tail_logit in np.arange(-10, -24, -0.05):
        logits = np.concatenate([head, np.full(130_000, tail_logit)]).astype(np.float32)
        running = np.exp(logits, dtype=np.float64).cumsum()
        slack = 0.002 * (1 - top_p)
        least, most = running.searchsorted(top_p * running[-1] * np.array([1 - slack, 1 + slack]))
        (token,) = native_sampler()([(logits, 1, 0, top_p, 0, 1)])
        assert least <= token <= most, tail_logit


@pytest.mark.parametrize("tail_step", [0, 0.386, 1], ids=["exact", "furthest off", "between"])
@pytest.mark.parametrize("min_p", [0, 0.02])
def test_estimating_the_tail_changes_no_token(each_isa, tail_step, min_p):
    """The tail's blocks have one peak each, and the step below it sets the estimate's error."""
    rng = np.random.default_rng(0)
    for tail_logit in np.linspace(-8.1, -12, 12):
        logits = np.full(20_000, tail_logit - tail_step, np.float32)
        logits[::128] = tail_logit
        logits[rng.choice(512, 60, replace=False)] = -np.linspace(0, 7, 60)
        weights = np.exp(logits, dtype=np.float64)
        by_size = np.argsort(-weights, kind="stable")
        last = weights[by_size].cumsum().searchsorted(0.6 * weights.sum())
        weights[by_size[last + 1 :]] = 0
        running = np.where(weights >= min_p, weights, 0).cumsum()

        quantiles = 1 - rng.random(100)
        tokens = native_sampler()([(logits, 1, 0, 0.6, min_p, quantile) for quantile in quantiles])
        assert tokens == running.searchsorted(quantiles * running[-1]).tolist(), tail_logit


def test_a_token_that_the_estimate_leaves_in_doubt_can_be_drawn_first(each_isa):
    """The tail weighs 0.1, so top-p needs 1.021. A tail 6% lighter would leave token 0 out."""
    weights = np.concatenate([[0.01, 1, 0.02], np.full(10_000, 1e-5)])
    logits = np.log(weights).astype(np.float32)
    assert native_sampler()([(logits, 1, 0, 0.9036, 0, 0.005)]) == [0]


def test_a_negligible_tail_does_not_add_a_tied_token_to_the_nucleus(each_isa):
    logits = np.full(256, -30, np.float32)
    logits[:2] = 0
    assert native_sampler()([(logits, 1, 0, 0.5, 0, 0.75)]) == [0]


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
def test_one_logit_that_is_not_finite_is_found_wherever_it_stands(each_isa, value):
    rows = np.zeros((300, 300), np.float32)
    np.fill_diagonal(rows, value)
    assert native_sampler()([(row, 1, 0, 0.9, 0, 0.5) for row in rows]) == [-1] * 300


@pytest.mark.parametrize("quantile", [1e-300, 1])
@pytest.mark.parametrize("top_p", [0.9, 1])
def test_the_ends_of_the_range_never_draw_a_masked_token(each_isa, quantile, top_p):
    logits = np.full(200, -np.inf, np.float32)
    logits[70:130] = np.linspace(0, 0.1, 60)
    (token,) = native_sampler()([(logits, 1, 0, top_p, 0, quantile)])
    assert 70 <= token < 130


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.9}, {"top_k": 5}], ids=str)
@pytest.mark.parametrize("masked", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("peak", [0, 1e37])
def test_logits_whose_sum_overflows_are_sampled(each_isa, options, masked, peak):
    logits = np.full(1000, masked, np.float32)
    logits[:800] = peak / 2 - 100
    logits[333] = peak
    with np.errstate(over="ignore"):
        assert new_sampler(**options).sample(logits) == 333


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of rows in each call of the native sampler."""
    batch_sizes, sample_tokens = [], native_sampler()

    def counting(rows, runtime):
        batch_sizes.append(len(rows))
        return sample_tokens(rows, runtime)

    monkeypatch.setattr(sampler_module, "native_sampler", lambda: counting)
    return batch_sizes


def test_the_engine_samples_a_steps_rows_in_one_call(batch_sizes, monkeypatch):
    # Jobs that are slow, or not yet known to be quick, take turns instead.
    monkeypatch.setattr("exlkit.generation.engine.QUICK_SAMPLING_SECONDS", np.inf)
    with exlkit.load(GPTQ) as model:
        model.generate_many([[5], [6], [7]], max_tokens=4, ignore_eos=True)
    assert batch_sizes == [3] * 4


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_draw_the_tokens_that_one_would(threads):
    rng = np.random.default_rng(threads)
    rows = []
    for index in range(40):
        logits = rng.normal(0, 3, rng.integers(1, 30_000)).astype(np.float32)
        rows.append((logits, index % 3 / 2, index % 4 * 20, 0.9, 0.0, 1 - rng.random()))
    rows[7][0][0] = np.nan
    alone = [native_sampler()([row])[0] for row in rows]
    assert native_sampler()(rows, start_runtime(threads)) == alone
    assert alone.count(-1) == 1


def test_a_bad_row_fails_alone(batch_sizes):
    logits = np.zeros((6, 100), np.float32)
    logits[:, 7] = 50
    logits[1, 99], logits[2, 3], logits[3] = np.nan, -np.nan, -np.inf
    samplers = [new_sampler(top_p=0.9) for _ in range(5)] + [new_sampler(typical_p=0.5)]
    rows = [sampler.prepare(row) for sampler, row in zip(samplers, logits, strict=True)]
    sample_rows(rows)
    assert batch_sizes == [5]
    for index, error in [(1, BackendError), (2, BackendError), (3, RequestError)]:
        with pytest.raises(error):
            samplers[index].finish(rows[index])
    assert [samplers[index].finish(rows[index]) for index in (0, 4, 5)] == [7, 7, 7]


def test_logprobs_are_the_models_own_despite_a_processor():
    sampler = new_sampler(temperature=0, logprobs=0)
    logits = np.log(np.array([0.75, 0.25], np.float32))
    assert sampler.sample(logits, process=lambda row: -row) == 1
    assert sampler.logprob.logprob == pytest.approx(np.log(0.25))


@pytest.mark.parametrize("temperature", [1e-31, 1e31, np.inf, np.nan])
def test_a_temperature_whose_inverse_is_no_ordinary_float_is_refused(temperature):
    with pytest.raises(ValueError, match="temperature"):
        native_sampler()([(np.zeros(8, np.float32), temperature, 0, 0.9, 0, 0.5)])
