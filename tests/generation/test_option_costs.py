"""The options that take long lists, at their limits."""

import tracemalloc

import pytest

from exlkit import Options, PromptTooLongError, RequestError
from exlkit.text.automaton import Automaton

LONG = "ab" * 120_000


@pytest.fixture
def steps(monkeypatch):
    """Counts the characters that any automaton reads."""
    characters = []
    advance = Automaton.advance

    def counting(self, state, character):
        characters.append(character)
        return advance(self, state, character)

    monkeypatch.setattr(Automaton, "advance", counting)
    return characters


@pytest.mark.parametrize("option", ["stop", "banned_strings"])
def test_a_long_string_takes_little_memory_for_any_number_of_requests(model, option):
    tracemalloc.start()
    try:
        streams = [model.stream("Hi", max_tokens=9, **{option: LONG}) for _ in range(16)]
        assert all(stream.result.token_ids for stream in streams)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * len(LONG)


@pytest.mark.parametrize("option", ["stop", "banned_strings"])
def test_a_reply_that_follows_a_long_string_is_read_once(model, option, steps):
    options = {option: "a" * 1000, "logit_bias": {model.tokenizer.token_to_id("a"): 99}}
    results = model.generate_many(["Hi"] * 4, max_tokens=100, **options)
    assert [result.text for result in results] == ["a" * 100] * 4
    assert len(steps) <= 1000 + 4 * 100


def test_many_dry_breakers_take_one_pass_over_the_vocabulary(model, steps):
    looping = {"logit_bias": {70: 30}, "temperature": 0, "max_tokens": 30, "dry_multiplier": 1}
    others = [f"breaker {number}" for number in range(10_000)]
    assert set(model.generate([5], dry_sequence_breakers=others, **looping).token_ids) != {70}
    assert len(steps) <= sum(len(model.tokenizer.token_bytes(token)) for token in range(512))
    breakers = [*others, model.tokenizer.decode([70])]
    assert set(model.generate([5], dry_sequence_breakers=breakers, **looping).token_ids) == {70}


def test_requests_that_differ_in_their_seeds_share_their_lists(model):
    base = Options(logit_bias=dict.fromkeys(range(500), 0.1), stop=["a", "b"], schema={})
    options = model._requests.options(base, {"seed": 1})
    assert (options.seed, base.seed) == (1, None)
    assert all(getattr(options, name) is getattr(base, name) for name in ("logit_bias", "schema"))
    with pytest.raises(RequestError, match="schema and regex"):
        model.stream("Hi", base, regex="a")


def test_tools_count_towards_the_size_of_a_prompt(model):
    tool = {"type": "function", "function": {"name": "f", "description": "x" * 2_000_000}}
    with pytest.raises(PromptTooLongError, match="characters"):
        model.stream([{"role": "user", "content": "Hi"}], tools=[tool])
