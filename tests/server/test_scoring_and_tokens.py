"""Scored prompts, the tokenizer's routes, metrics, and adapters as model names."""

import numpy as np
import openai
import pytest
from helpers import CHECKPOINTS, GPTQ, expected, wait_until
from prometheus_client.parser import text_string_to_metric_families
from servers import ask, ask_stream, await_health, send, serving_here

import exlkit

COMPLETIONS = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


def test_echo_with_logprobs_scores_the_prompt_as_transformers_does(server):
    ids, logits = expected(GPTQ.name)
    wanted = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    body = {"prompt": [ids, ids[:1]], "echo": True, "logprobs": 2, "max_tokens": 0}
    _, response = ask(server, COMPLETIONS, body)
    whole, single = (choice["logprobs"] for choice in response["choices"])
    assert whole["token_logprobs"][0] is None and whole["top_logprobs"][0] is None
    assert len(whole["tokens"]) == len(whole["text_offset"]) == len(ids)
    next_tokens = wanted[np.arange(len(ids) - 1), ids[1:]]
    assert whole["token_logprobs"][1:] == pytest.approx(next_tokens, abs=0.1)
    best = [max(top.values()) for top in whole["top_logprobs"][1:]]
    assert best == pytest.approx(wanted[:-1].max(axis=1), abs=0.1)
    assert single["token_logprobs"] == [None]
    assert response["usage"]["completion_tokens"] == 0


def test_a_scored_prompt_runs_on_into_its_reply_whole_and_streamed(exl2_model):
    prompt = "the cat sat on the mat, " * 4
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 3, "regex": "[a-z]{30}"}
    with serving_here(exl2_model) as server:
        (choice,) = ask(server, COMPLETIONS, body | {"seed": 0})[1]["choices"]
        _, events = ask_stream(server, COMPLETIONS, body | {"seed": 0})
    logprobs = choice["logprobs"]
    assert choice["text"].startswith(prompt)
    assert len(logprobs["tokens"]) == len(exl2_model.encode(prompt)) + 3
    # The BOS and the space before the first word are not in the text.
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[2:]:
        assert choice["text"].startswith(token, offset)
    for key, values in logprobs.items():
        pieces = [event["choices"][0]["logprobs"] or {key: []} for event in events]
        assert [value for piece in pieces for value in piece[key]] == values


@pytest.mark.parametrize(("is_shown", "width"), [(False, 0), (True, len("<s>"))])
def test_a_special_token_takes_up_only_the_text_that_it_is_given(is_shown, width, exl2_model):
    bos = exl2_model.tokenizer.bos_token_id
    body = {"prompt": "the<s>cat", "echo": True, "logprobs": 0, "max_tokens": 3}
    body |= {"logit_bias": {str(bos): 100}, "decode_special_tokens": is_shown}
    with serving_here(exl2_model) as server:
        (choice,) = ask(server, COMPLETIONS, body)[1]["choices"]
    assert len(choice["text"]) == 9 + 3 * width
    assert choice["logprobs"]["text_offset"][-3:] == [9, 9 + width, 9 + 2 * width]


@pytest.mark.parametrize("echo", [False, True])
def test_a_healed_token_starts_in_the_prompt(echo, exl2_model):
    prompt, healed = "the cat sat on the", " the"
    assert exl2_model.tokenizer.token_bytes(exl2_model.encode(prompt)[-1]) == healed.encode()
    favourite = exl2_model.encode("the cat")[-1]
    body = {"prompt": prompt, "echo": echo, "logprobs": 0, "max_tokens": 3, "token_healing": True}
    with serving_here(exl2_model) as server:
        (choice,) = ask(server, COMPLETIONS, body | {"logit_bias": {str(favourite): 100}})[1][
            "choices"
        ]
    tokens, offsets = (choice["logprobs"][key][-3:] for key in ("tokens", "text_offset"))
    assert tokens[0].startswith(healed)
    assert offsets[0] == (len(prompt) - len(healed) if echo else 0)
    assert [choice["text"][offset:] for offset in offsets[1:]] == ["".join(tokens[1:]), tokens[2]]


def test_the_alternatives_of_scored_prompts_are_limited(server):
    body = {"prompt": [[5] * 60_000, [5]], "echo": True, "logprobs": 100}
    status, response = ask(server, COMPLETIONS, body)
    assert status == 400 and "10,000,000 alternatives" in response["error"]["message"]


def test_tokenize_and_detokenize(exl2_model):
    tokenizer = exl2_model.tokenizer
    with serving_here(exl2_model) as server:
        _, found = ask(server, "/tokenize", {"prompt": "the é", "return_token_strs": True})
        assert found["tokens"] == tokenizer.encode("the é") and found["token_strs"][0] == "<s>"
        assert found["count"] == len(found["tokens"])
        assert found["max_model_len"] == exl2_model.info.context
        _, bare = ask(server, "/tokenize", {"prompt": "the é", "add_special_tokens": False})
        assert bare["tokens"] == found["tokens"][1:]
        assert (
            ask(server, "/tokenize", {"prompt": "", "add_special_tokens": False})[1]["count"] == 0
        )
        assert ask(server, "/detokenize", {"tokens": found["tokens"]})[1] == {"prompt": "<s> the é"}
        assert ask(server, "/tokenizer_info")[1]["eos_token"] == "</s>"


def test_tokenize_counts_a_chat_as_a_completion_does(server):
    chat = {"model": "any", "messages": HI}
    usage = server.client.chat.completions.create(**chat, max_tokens=1).usage
    assert ask(server, "/tokenize", chat)[1]["count"] == usage.prompt_tokens


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {}, "prompt is missing"),
        ("/tokenize", {"prompt": "a" * 3_000_000}, "too long"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "no option named prompt"),
        (
            "/tokenize",
            {"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]},
            "reads no file",
        ),
        ("/detokenize", {}, "tokens is missing"),
        ("/detokenize", {"tokens": [10**6]}, "from 0 to 511"),
        ("/detokenize", {"tokens": [1] * 250_001}, "limit is 250,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_to_the_tokenizer(server, path, body, named):
    status, response = ask(server, path, body)
    assert status == 400 and named in response["error"]["message"]


def read_metrics(server):
    text = send(server, "/metrics").getresponse().read().decode()
    return {
        (sample.name, sample.labels.get("finished_reason")): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_count_finished_and_abandoned_requests(server):
    def growth(name, reason=None):
        key = (f"vllm:{name}", reason)
        return read_metrics(server).get(key, 0) - before.get(key, 0)

    await_health(server, running=0, open_sequences=0)
    before = read_metrics(server)
    body = {"prompt": [5, 6, 7], "ignore_eos": True}
    assert ask(server, COMPLETIONS, body | {"max_tokens": 4, "n": 2})[0] == 200
    wait_until(lambda: growth("request_success_total", "length") == 2)
    assert (growth("prompt_tokens_total"), growth("generation_tokens_total")) == (6, 8)
    assert growth("time_to_first_token_seconds_count") == 2

    connection = send(server, COMPLETIONS, body)
    await_health(server, running=1)
    assert growth("num_requests_running") == 1 and 0 < growth("kv_cache_usage_perc") < 1
    connection.close()
    wait_until(lambda: growth("request_success_total", "abort") >= 1)


def test_each_adapter_is_a_model_name():
    lora = {"qv": "tiny-llama-lora-qv", "rs": "tiny-llama-lora-rslora-patterns"}
    lora = {name: next(CHECKPOINTS.parent.glob(f"*/{folder}")) for name, folder in lora.items()}
    request = {"prompt": [5, 6, 7], "max_tokens": 0, "echo": True, "logprobs": 0}
    with exlkit.load(GPTQ, backend="cpu", lora=lora) as model, serving_here(model) as server:
        assert [card.id for card in server.client.models.list()] == ["tiny", "qv", "rs"]
        assert server.client.models.retrieve("qv").parent == "tiny"
        scores = set()
        for name, adapter in [("tiny", None), ("qv", "qv"), ("rs", "rs")]:
            reply = server.client.completions.create(model=name, prompt="a", max_tokens=9, seed=0)
            assert reply.model == name
            assert (
                reply.choices[0].text
                == model.generate("a", max_tokens=9, seed=0, adapter=adapter).text
            )
            (choice,) = server.client.completions.create(model=name, **request).choices
            scores.add(choice.logprobs.token_logprobs[-1])
        assert len(scores) == 3
        with pytest.raises(openai.NotFoundError, match="Choose from: tiny, qv, rs"):
            server.client.completions.create(model="vq", **request)
        assert ask(server, COMPLETIONS, request | {"model": "qv", "adapter": "rs"})[0] == 400
