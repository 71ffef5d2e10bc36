"""Healing, banned strings, log-probabilities, drafts, and a long run of all of them at once."""

import gc
import random
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import CHECKPOINTS, EXL2, GPTQ, random_ids, worker_of

import exlkit
from exlkit.generation.bans import BanGuard, banned_automaton

RUN = {"ignore_eos": True, "seed": 3}


@pytest.mark.parametrize("fixture", ["model", "exl2_model"])
def test_healing_extends_the_last_token_and_repeats_no_text(fixture, request):
    model, firsts = request.getfixturevalue(fixture), set()
    for seed in range(30):
        options = {"max_tokens": 3, "temperature": 50, "top_p": 1, "seed": seed}
        result = model.generate("value of t", token_healing=True, **options)
        assert result.prompt_token_ids == model.tokenizer.encode("value of t")[:-1]
        whole = model.tokenizer.decode(result.prompt_token_ids + result.token_ids)
        assert whole == "value of t" + result.text
        firsts.add(result.token_ids[0])
    assert len(firsts) > 1


@pytest.mark.parametrize("min_tokens", [0, 2])
def test_a_stop_token_that_only_restores_a_healed_prompt_ends_nothing(min_tokens, model):
    last = model.tokenizer.encode("value of t")[-1]
    options = {"token_healing": True, "max_tokens": 3, "logit_bias": {last: 100}}
    result = model.generate("value of t", stop=[last], min_tokens=min_tokens, **options)
    assert result.token_ids[0] == last and result.token_ids[-1] == last
    assert (len(result.token_ids), result.finish_reason) == (max(2, min_tokens + 1), "stop")


def test_a_special_token_is_not_healed(model):
    result = model.generate("a<|im_end|>", token_healing=True, max_tokens=1)
    assert result.prompt_token_ids[-1] == 2


def test_a_banned_string_is_rewound_to_its_first_token(model):
    options = {"max_tokens": 30, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    free = model.generate("The", **options)
    pieces = [model.tokenizer.decode([token]) for token in free.token_ids]
    at = next(i for i in range(4, 27) if "".join(pieces[i - 1 : i + 2]).isascii())
    banned = "".join(pieces[at : at + 2])
    stream = model.stream("The", banned_strings=banned.upper(), **options)
    text, result = "".join(chunk.text for chunk in stream), stream.result
    assert banned.lower() not in text.lower() and text == result.text
    assert (
        result.token_ids[:at] == free.token_ids[:at] and result.token_ids[at] != free.token_ids[at]
    )
    assert [one.token_id for one in result.logprobs] == result.token_ids and len(
        result.token_ids
    ) == 30


def test_a_banned_character_that_spans_tokens():
    guard = BanGuard(banned_automaton(["É"]))
    assert [guard.push(data) for data in (b"a", b"b\xc3", b"\xa9")] == [(1, 0), (0, 0), (0, 2)]
    assert [guard.push(data) for data in (b"\xc3", b"\xa8")] == [(0, 0), (2, 0)]


def test_logprobs_are_the_models_own(model):
    stream = model.stream("The", max_tokens=9, logprobs=3, temperature=2, logit_bias={70: 3}, **RUN)
    streamed, result = [one for chunk in stream for one in chunk.logprobs], stream.result
    wanted = torch.tensor(model.logits(result.prompt_token_ids + result.token_ids)).log_softmax(-1)
    assert streamed == result.logprobs
    for one, row in zip(streamed, wanted[-10:-1], strict=True):
        assert one.logprob == pytest.approx(row[one.token_id].item(), abs=1e-5)
        assert list(one.top) == row.topk(3).indices.tolist()
        assert list(one.top.values()) == pytest.approx(row.topk(3).values.tolist(), abs=1e-5)
    assert model.generate("The", max_tokens=1).logprobs is None


def test_dry_breaks_a_loop(model):
    looping = {"logit_bias": {70: 30}, "temperature": 0, "max_tokens": 30}
    assert set(model.generate([5], **looping).token_ids) == {70}
    assert set(model.generate([5], dry_multiplier=1, **looping).token_ids) != {70}
    breaker = {"dry_sequence_breakers": model.tokenizer.decode([70])}
    assert set(model.generate([5], dry_multiplier=1, **breaker, **looping).token_ids) == {70}


VARIED = [
    {"temperature": 0},
    {"temperature": 0.3, "logit_bias": dict.fromkeys([70, 71], 50)},
    {"temperature": 0.1, "repetition_penalty": 1.2, "logprobs": 2, "dry_multiplier": 0.5},
    {"temperature": 0.2, "banned_strings": ["the", "in", "ed"], "token_healing": True},
    {"temperature": 0.3, "regex": "(ab|cd){20}", "logprobs": 0},
    {"temperature": 1, "stop": ["e ", "on"], "typical_p": 0.9, "xtc_probability": 0.5},
]


@pytest.mark.parametrize(
    "drafting",
    [
        {"ngram_draft": True},
        {"draft_model": GPTQ},
        {"draft_model": CHECKPOINTS / "tiny-llama-gptq2"},
    ],
    ids=["ngram", "the same model", "another model"],
)
def test_drafting_never_changes_the_output(drafting, model):
    accepted = 0
    with exlkit.load(GPTQ, **drafting) as drafted:
        for options in VARIED:
            prompts, options = (
                [random_ids(9) * 2, random_ids(70)],
                {"max_tokens": 60, **RUN, **options},
            )
            for prompt, found in zip(
                prompts, drafted.generate_many(prompts, **options), strict=True
            ):
                wanted = model.generate(prompt, **options)
                for name in ("token_ids", "text", "finish_reason", "logprobs"):
                    assert getattr(found, name) == getattr(wanted, name)
                accepted += found.metrics.accepted_tokens
    assert accepted > 0


def test_a_draft_model_runs_on_the_main_models_threads():
    with exlkit.load(GPTQ, draft_model=GPTQ) as drafted:
        engine = worker_of(drafted).engine
        assert engine._proposer._engine.backend.runtime is engine.backend.runtime


def test_a_draft_model_needs_the_same_tokenizer():
    with pytest.raises(exlkit.ExlkitError, match="another tokenizer"):
        exlkit.load(GPTQ, draft_model=EXL2)


def test_the_next_turn_computes_only_what_is_new(model):
    chat = [{"role": "user", "content": "The value of " * 60}]
    first = model.generate(chat, max_tokens=1)
    chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More"}]
    metrics = model.generate(chat, max_tokens=1).metrics
    assert metrics.cached_tokens >= first.metrics.prompt_tokens > 100


def test_a_soak_of_mixed_and_cancelled_requests(model):
    rng = random.Random(0)
    kinds = [
        (
            random_ids(rng.choice([1, 9, 64, 100]), seed % 3),
            {"max_tokens": rng.randint(1, 40), **RUN, **options},
        )
        for seed, options in enumerate(VARIED * 8)
    ]
    alone = [model.generate(prompt, **options).token_ids for prompt, options in kinds]
    with exlkit.load(GPTQ, context=192, cache_tokens=512, ngram_draft=True, threads=1) as shared:
        pool, sizes, cancelled = worker_of(shared).engine.scheduler.pool, [], 0
        tracemalloc.start()
        for wave in range(100):
            picks = rng.choices(range(len(kinds)), k=20)
            streams = [shared.stream(kinds[pick][0], **kinds[pick][1]) for pick in picks]
            for stream in rng.sample(streams, 6):
                if rng.random() < 0.5:
                    next(stream)
                stream.cancel()
            for pick, stream in zip(picks, streams, strict=True):
                found, was_cut = stream.result.token_ids, stream.result.finish_reason == "cancelled"
                assert found == alone[pick][: len(found) if was_cut else None]
                cancelled += was_cut
            assert pool.available == 8
            if wave % 20 == 19:
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert cancelled > 100 and np.ptp(sizes) < 300_000
