"""`Model.logits`, `Model.score`, and the options that reach into sampling."""

import numpy as np
import pytest
import torch
from helpers import GPTQ, ROOT, random_ids, record_passes

import exlkit
from exlkit import Options, PromptTooLongError, RequestError

GREEDY = {"temperature": 0, "ignore_eos": True}
ADAPTERS = ROOT / "tests/data/families"
CHAT = [{"role": "user", "content": "The value?"}]


def total(passes):
    return sum(map(sum, passes))


def test_a_loop_over_logits_gives_generates_tokens_for_one_token_a_step(model, monkeypatch):
    ids, passes = random_ids(150, seed=101), record_passes(model, monkeypatch)
    for _ in range(70):
        ids.append(int(model.logits(ids, last=1)[0].argmax()))
    assert total(passes) <= 150 + 69
    assert ids[150:] == model.generate(ids[:150], max_tokens=70, **GREEDY).token_ids


def test_forking_and_rewinding_cost_only_the_new_tokens(model, monkeypatch):
    ids = random_ids(200, seed=102)
    branches = [[*ids, 5, 6], [*ids, 7, 8], [*ids[:130], 9, 10], [*ids, 5, 6, 11, 12]]
    model.logits(ids, last=0)
    passes = record_passes(model, monkeypatch)
    found = [model.logits(branch, last=2) for branch in branches]
    assert passes == [[2]] * 4
    for branch, rows in zip(branches, found, strict=True):
        assert np.array_equal(rows, model.logits(branch)[-2:])


@pytest.mark.parametrize("last", [-1, 4, 1.0, True])
def test_last_must_count_some_of_the_rows(model, last):
    with pytest.raises(RequestError, match=r"last is .* from 0 to 3"):
        model.logits([5, 6, 7], last=last)


def test_no_tokens_only_fills_the_cache(model):
    ids = random_ids(100, seed=103)
    stream = model.stream(ids, max_tokens=0)
    assert list(stream) == []
    assert (stream.result.finish_reason, stream.result.token_ids) == ("length", [])
    assert model.generate([*ids, 5], max_tokens=1).metrics.cached_tokens == 100
    assert model.generate([5] * model.info.context, max_tokens=0).text == ""


def assert_scores(model, scores, ids):
    """Check that these are the log-probabilities of the last of `ids`."""
    rows = torch.tensor(model.logits(ids)).log_softmax(-1)[len(ids) - len(scores) - 1 : -1]
    assert [score.token_id for score in scores] == ids[len(ids) - len(scores) :]
    for score, row in zip(scores, rows, strict=True):
        assert score.logprob == pytest.approx(row[score.token_id].item(), abs=1e-5)
        assert list(score.top) == row.topk(len(score.top)).indices.tolist()


@pytest.mark.parametrize("reuse_prefix", [True, False])
def test_scoring_computes_the_prompt_once_and_batches_the_rest(reuse_prefix, monkeypatch):
    prompt = random_ids(100)
    continuations = [random_ids(length, seed=length) for length in (3, 1, 0, 90, 7)]
    with exlkit.load(GPTQ, reuse_prefix=reuse_prefix) as model:
        passes = record_passes(model, monkeypatch)
        found = model.score(prompt, continuations, logprobs=2)
        assert total(passes) == 99 + sum(map(len, continuations))
        assert max(map(len, passes)) >= 3
        for scores, continuation in zip(found, continuations, strict=True):
            assert len(scores) == len(continuation)
            assert all(len(score.top) == 2 for score in scores)
            assert_scores(model, scores, prompt + continuation)


@pytest.mark.parametrize("fixture", ["model", "exl2_model"])
def test_text_is_tokenised_together_with_its_prompt(fixture, request):
    model = request.getfixturevalue(fixture)
    whole = model.tokenizer.encode("value of the value")
    (clean,) = model.score("value of", [" the value"])
    (merged,) = model.score("value of t", ["he value"])
    assert clean == merged and len(clean) == len(whole) - len(model.encode("value of"))
    assert_scores(model, clean, whole)

    # Ids stay as they are, and no space is put between them and the text.
    prompt = model.encode("value of t")
    (scores,) = model.score(prompt, ["he"])
    ids = prompt + [score.token_id for score in scores]
    assert model.tokenizer.decode(ids) == "value of the"
    assert_scores(model, scores, ids)


def test_a_chat_is_continued_with_its_answer(model):
    (scores,) = model.score(CHAT, ["the value<|im_end|>"])
    assert_scores(model, scores, model.encode(CHAT) + model.encode("the value<|im_end|>"))


@pytest.mark.parametrize(
    ("prompt", "continuations", "error", "named"),
    [
        ("a", "yes", RequestError, "should be a list of strings"),
        ("a", [5], RequestError, r"continuations\[0\].*list of token ids"),
        ("a", [[5], [512]], RequestError, r"continuations\[1\].*holds 512"),
        ("", ["a"], RequestError, "empty"),
        ("t", ["he"], RequestError, "merges with the prompt's first token"),
        ("a", [[5] * 9999], PromptTooLongError, "10000 tokens"),
    ],
)
def test_bad_scoring(model, prompt, continuations, error, named):
    with pytest.raises(error, match=named):
        model.score(prompt, continuations)


@pytest.mark.parametrize("drafting", [{}, {"draft_model": GPTQ}])
def test_a_processor_sees_each_row_once_and_decides_the_token(drafting):
    seen = []

    def second_best_at_times(token_ids, logits):
        seen.append((token_ids, logits.copy()))
        if len(token_ids) % 4 == 0:
            logits[logits.argmax()] = -np.inf

    with exlkit.load(GPTQ, **drafting) as model:
        options = {"max_tokens": 20, "logprobs": 1, **GREEDY}
        result = model.generate([5, 6], logits_processor=second_best_at_times, **options)
        ids = [5, 6, *result.token_ids]
        rows = model.logits(ids)[1:-1]
        assert_scores(model, result.logprobs, ids)  # they stay the model's own
    assert [token_ids for token_ids, _ in seen] == [ids[:end] for end in range(2, 22)]
    assert np.array_equal([row for _, row in seen], rows)
    ranks = [int((row > row[token]).sum()) for row, token in zip(rows, ids[2:], strict=True)]
    assert ranks == [0, 0, 1, 0] * 5


def test_a_processor_may_return_a_row_and_sees_what_a_grammar_forbids(model):
    def keep_only_the_best(token_ids, logits):
        return torch.where(torch.arange(len(logits)) == int(logits.argmax()), 0.0, -np.inf)

    options = {"regex": "[ab]{9}", "temperature": 5, "logits_processor": keep_only_the_best}
    wanted = model.generate("The", regex="[ab]{9}", temperature=0)
    assert model.generate("The", **options).text == wanted.text


def raising(error):
    def processor(token_ids, logits):
        raise error

    return processor


@pytest.mark.parametrize(
    ("processor", "error", "named"),
    [
        (raising(KeyError("mine")), KeyError, "mine"),
        (raising(SystemExit()), RequestError, "raised SystemExit"),
        (raising(StopIteration()), RequestError, "raised StopIteration"),
        (lambda ids, logits: logits[:5], RequestError, r"shape \(5,\)"),
        (lambda ids, logits: 7, RequestError, "returned 7"),
        (lambda ids, logits: logits * np.nan, RequestError, "nan after logits_processor"),
        (lambda ids, logits: logits.fill(-np.inf), RequestError, "left none"),
    ],
)
def test_a_faulty_processor_ends_its_own_request_alone(model, processor, error, named):
    wanted = model.generate("The", max_tokens=30, **GREEDY).text
    other = model.stream("The", max_tokens=30, **GREEDY)
    with pytest.raises(error, match=named):
        list(model.stream("The", logits_processor=processor))
    assert other.result.text == wanted and model.status.healthy


def test_a_processor_cannot_deadlock_its_model(model):
    with pytest.raises(RequestError, match="engine thread"):
        model.generate("The", logits_processor=lambda ids, logits: model.logits(ids, last=1)[0])


def test_min_tokens_holds_off_eos_and_stops(model):
    eager = {"logit_bias": {2: 100, 70: 90, 71: 80}, "temperature": 0}
    assert model.generate(CHAT, min_tokens=3, **eager).token_ids == [70, 70, 70, 2]
    assert model.generate(CHAT, min_tokens=2, stop=[70], **eager).token_ids == [71, 71, 2]

    letter = model.tokenizer.decode([70])
    result = model.generate(CHAT, min_tokens=3, stop=letter, logit_bias={70: 90})
    assert (result.text, result.finish_reason) == (letter * 3, "stop")
    assert model.generate(CHAT, min_tokens=9, choices=["a"]).text == "a"


def test_options_come_as_an_object_that_keywords_override(model):
    base = Options(max_tokens=7, seed=1, temperature=2, ignore_eos=True)
    wanted = model.generate("The", max_tokens=7, seed=2, temperature=2, ignore_eos=True)
    assert model.generate("The", base, seed=2).token_ids == wanted.token_ids
    assert len(model.generate("The", base).token_ids) == 7


def test_generate_many_takes_options_for_each_prompt(model):
    each = [Options(max_tokens=count, seed=count, read_ahead=1) for count in (3, 9)]
    found = model.generate_many(["The", "A"], each, ignore_eos=True)
    for prompt, options, result in zip(["The", "A"], each, found, strict=True):
        assert result.token_ids == model.generate(prompt, options, ignore_eos=True).token_ids
    with pytest.raises(RequestError, match="3 prompts and 2 options"):
        model.generate_many(["a", "b", "c"], each)
    with pytest.raises(RequestError, match=r"options\[1\]"):
        model.generate_many(["a", "b"], [each[0], "greedy"])


def test_adapters_never_share_the_prefix_cache():
    paths = {
        "a": ADAPTERS / "tiny-llama-lora-qv",
        "b": ADAPTERS / "tiny-llama-lora-rslora-patterns",
    }
    ids, wanted = random_ids(150), {}
    for name in (None, "a", "b"):
        with exlkit.load(GPTQ, lora=paths.get(name)) as alone:
            wanted[name] = alone.logits(ids, last=1)
    assert len({row.tobytes() for row in wanted.values()}) == 3

    with exlkit.load(GPTQ, lora=paths, cache_tokens=2048) as model:
        for cached in (0, 149):
            results = model.generate_many(
                [ids] * 3, [Options(adapter=name) for name in wanted], max_tokens=1, **GREEDY
            )
            assert [result.metrics.cached_tokens for result in results] == [cached] * 3
        for name, row in wanted.items():
            assert np.array_equal(model.logits(ids, last=1, adapter=name), row)
            (scores,) = model.score(ids, [[5]], adapter=name)
            logprob = torch.tensor(row).log_softmax(-1)[0, 5].item()
            assert scores[0].logprob == pytest.approx(logprob, abs=1e-5)
        with pytest.raises(RequestError, match=r"no adapter named 'c'.*a, b"):
            model.logits(ids, adapter="c")
