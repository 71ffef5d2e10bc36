"""Bodies of the shapes that real clients send."""

import logging

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextFields
from servers import ask, ask_stream, serving_here

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
SAMPLING = {"max_tokens": 8, "temperature": 0.7, "top_p": 0.5, "presence_penalty": 0}

# The fields that SillyTavern's Text Completion mode sends to any server that it has no filter for.
SILLY_TAVERN = SAMPLING | {
    **dict.fromkeys(["max_new_tokens", "n_predict", "num_predict"], 8),
    **dict.fromkeys(["repetition_penalty", "rep_pen", "repeat_penalty"], 1.2),
    **dict.fromkeys(["stop", "stopping_strings"], ("\nUser:",)),
    **dict.fromkeys(["seed", "sampler_seed"], -1),
    **dict.fromkeys(
        ["typical_p", "typical", "tfs", "tfs_z", "guidance_scale", "smoothing_curve"], 1
    ),
    **dict.fromkeys(["min_p", "min_tokens", "skew", "top_a", "smoothing_factor", "mirostat"], 0),
    **dict.fromkeys(["mirostat_mode", "rep_pen_range", "repeat_last_n", "max_tokens_second"], 0),
    **dict.fromkeys(["dry_multiplier", "dry_penalty_last_n", "xtc_probability"], 0),
    **dict.fromkeys(["ban_eos_token", "ignore_eos", "temperature_last"], False),
    **dict.fromkeys(["add_bos_token", "skip_special_tokens", "cache_prompt"], True),
    **dict.fromkeys(["custom_token_bans", "negative_prompt", "grammar_string", "grammar"], ""),
    **dict.fromkeys(["truncation_length", "num_ctx"], 8192),
    "prompt": "User: Hi\nBot:",
    "top_k": 40,
    "dry_allowed_length": 2,
    "dry_base": 1.75,
    "dry_sequence_breakers": '["\\n", ":", "\\"", "*"]',
    "xtc_threshold": 0.1,
    "banned_strings": [],
    "json_schema": {},
    "logit_bias": [],
    "api_type": "tabby",
}


FUNCTION = {"name": "f", "description": "Does it", "parameters": {"type": "object"}, "strict": None}
# A value for each field of the openai package's request types.
OPENAI_VALUES = {
    "audio": {"format": "wav", "voice": "alloy"},
    "best_of": 1,
    "echo": True,
    "frequency_penalty": 0.5,
    "function_call": "none",
    "functions": [FUNCTION],
    "logit_bias": {"5": 1},
    "max_completion_tokens": 1,
    "max_tokens": 1,
    "messages": HI,
    "metadata": {"a": "b"},
    "modalities": ["text"],
    "model": "gpt-4o",
    "moderation": {"model": "any"},
    "n": 2,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "Hello"},
    "presence_penalty": 0.5,
    "prompt": "a",
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "reasoning_effort": "low",
    "response_format": {"type": "json_object"},
    "safety_identifier": "s",
    "seed": 1,
    "service_tier": "flex",
    "stop": ["a"],
    "store": True,
    "stream": False,
    "stream_options": {"include_usage": True, "include_obfuscation": False},
    "suffix": "",
    "temperature": 2,
    "tool_choice": "none",
    "tools": [{"type": "function", "function": FUNCTION}],
    "top_logprobs": 0,
    "top_p": 1,
    "user": "u",
    "verbosity": "low",
    "web_search_options": {},
}


@pytest.mark.parametrize(
    ("path", "request_type", "least"),
    [(CHAT, ChatFields, {"messages": HI}), (COMPLETIONS, TextFields, {"prompt": "a"})],
    ids=["chat", "completions"],
)
def test_each_field_of_the_openai_package_is_taken_or_refused_by_name(
    server, path, request_type, least
):
    values = OPENAI_VALUES | {"logprobs": True if path == CHAT else 1}
    for name in request_type.__annotations__:
        assert name in values, f"The openai package has a new field, {name}. Decide what it does."
        status, response = ask(server, path, least | {"max_tokens": 1, name: values[name]})
        if name in ("audio", "moderation", "web_search_options"):
            assert status == 400 and f"{name} cannot be honoured" in response["error"]["message"]
        else:
            assert status == 200, response


@pytest.mark.parametrize(
    "body",
    [
        {"stop": [], "logit_bias": {}, "seed": -1, "n": 1, "top_k": 0, "frequency_penalty": 0},
        {"min_p": 0.05, "reasoning_effort": "medium", "stream_options": {"include_usage": True}},
        {name: OPENAI_VALUES[name] for name in ("prediction", "stop", "tools")},
    ],
    ids=["SillyTavern", "Open WebUI", "Continue"],
)
def test_the_chats_of_front_ends_need_no_switch(server, body):
    messages = [
        {"role": "system", "content": "Be Bot."},
        {"role": "system", "name": "example_user", "content": "Hello"},
        {"role": "assistant", "content": " ", "reasoning_content": "Hm."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    status, events = ask_stream(server, CHAT, {"model": "", "messages": messages} | SAMPLING | body)
    assert status == 200 and all("error" not in event for event in events)


def text_of(server, **fields):
    status, response = ask(server, COMPLETIONS, {"prompt": "a", "max_tokens": 12} | fields)
    assert status == 200, response
    return response["choices"][0]["text"]


def test_foreign_fields_need_a_switch_and_are_logged_once(server, model, caplog):
    status, response = ask(server, COMPLETIONS, SILLY_TAVERN)
    assert status == 400 and "--ignore-unknown-fields" in response["error"]["message"]
    caplog.set_level(logging.WARNING, "exlkit")
    with serving_here(model, ignores_unknown_fields=True) as lenient:
        for _ in range(2):
            status, events = ask_stream(lenient, COMPLETIONS, SILLY_TAVERN)
            assert status == 200 and events[-1]["choices"][0]["finish_reason"]
        assert ask(lenient, CHAT, {"messages": HI, "audio": {"voice": "a"}})[0] == 400
    (line,) = [record.getMessage() for record in caplog.records]
    assert "'mirostat_mode'" in line and "'top_a'" in line and "'rep_pen'" not in line


@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"repetition_penalty": 0}, {"repetition_penalty": 1}),
        ({"repeat_penalty": 9}, {"repetition_penalty": 9}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"max_tokens": -1, "regex": "a{40}"}, {"max_tokens": 99, "regex": "a{40}"}),
        ({"logit_bias": [[70, 100], [70, False], [71, 99]]}, {"logit_bias": {"71": 99}}),
        ({"guided_choice": ["yes"]}, {"choices": ["yes"]}),
        ({"json_schema": {"const": 1}}, {"schema": {"const": 1}}),
        ({"stop_token_ids": [70], "stop": "zz", "logit_bias": {"70": 99}}, {"max_tokens": 0}),
        ({"grammar": "", "json_schema": {}, "logprobs": False, "stop": "", "dry_base": 0}, {}),
        (
            {"dry_multiplier": 99, "dry_sequence_breakers": '["d"]', "logit_bias": {"70": 30}},
            {"dry_multiplier": 99, "dry_sequence_breakers": ["d"], "logit_bias": {"70": 30}},
        ),
    ],
    ids=lambda fields: next(iter(fields), ""),
)
def test_other_servers_spellings_mean_ours(server, foreign, own):
    assert text_of(server, seed=3, **foreign) == text_of(server, seed=3, **own)


def test_a_seed_of_minus_one_is_random_even_over_a_default(model):
    with serving_here(model, defaults={"seed": 5, "temperature": 9, "ignore_eos": True}) as server:
        assert text_of(server) == text_of(server)
        assert text_of(server, seed=-1) != text_of(server, seed=-1)


def test_two_names_for_one_option_must_agree(server):
    status, response = ask(server, COMPLETIONS, {"prompt": "a", "max_tokens": 1, "n_predict": 2})
    assert status == 400 and "two names" in response["error"]["message"]


def test_min_tokens_holds_back_eos(server):
    body = {"prompt": "a", "logit_bias": {"2": 100}, "min_tokens": 5}
    assert ask(server, COMPLETIONS, body)[1]["usage"]["completion_tokens"] == 6


def test_options_that_only_python_has_are_unknown(server):
    status, response = ask(server, COMPLETIONS, {"prompt": "a", "read_ahead": 1})
    assert status == 400 and "no option named read_ahead" in response["error"]["message"]


def test_an_overflow_has_the_words_that_litellm_and_langchain_look_for(server):
    _, response = ask(server, COMPLETIONS, {"prompt": [5] * 100_001})
    assert "prompt is too long" in response["error"]["message"]
