"""Reasoning, tools, continuing and infill over HTTP, on a model that says what it is told to."""

import json

import pytest
import scripted_model
from helpers import TEMPLATES
from servers import ask, ask_stream, serving, serving_here

import exlkit

CHAT = "/v1/chat/completions"
END, START = "<|im_end|>", "assistant\n"
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
THOUGHT = ["<think>", "\nHm", ", so.\n", "</think>", "\n\n"]
BOOKING = ["<tool_call>", '\n{"name": "book", "arguments": {"nights": 3}}\n', "</tool_call>"]
SCRIPTS = {
    "@think": [[START, *THOUGHT, "It is", " four.", END]],
    "@sum": [[START, *THOUGHT, '{"sum": 4}', END]],
    "@call": [[START, *THOUGHT, *BOOKING, '\n<tool_call>{"name": "pay"}', END]],
    "@booked": [[START, "Done.", END]],
    INFILL[1]: [[INFILL[2], "a + b", END]],
}
BOOK = {"name": "book", "parameters": {"type": "object", "properties": {"nights": {"const": 3}}}}
TOOLS = [{"type": "function", "function": function} for function in (BOOK, {"name": "pay"})]
SUM = {"type": "object", "properties": {"sum": {"const": 4}}, "additionalProperties": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    template = (TEMPLATES / "chatml-tools.jinja").read_text(encoding="utf-8")
    template = "{{ greeting }}{{ reasoning_effort }}" + template
    special = [END, "<|im_start|>", *INFILL]
    path = tmp_path_factory.mktemp("scripted") / "model"
    return scripted_model.build(path, template, SCRIPTS, special, do_sample=False)


@pytest.fixture(scope="module")
def scripted(folder):
    with exlkit.load(folder, backend="cpu", context=2048, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def server(scripted):
    with serving_here(scripted) as server:
        yield server


def user(text):
    return {"role": "user", "content": text}


def chat(server, *messages, **fields):
    """Return the whole choice, after checking that the streamed one says the same."""
    body = {"messages": messages, "max_tokens": 200} | fields
    status, whole = ask(server, CHAT, body)
    assert status == 200, whole
    (choice,) = whole["choices"]
    message = choice["message"]
    entries = [event["choices"][0] for event in ask_stream(server, CHAT, body)[1]]
    deltas = [entry["delta"] for entry in entries]
    assert entries[-1]["finish_reason"] == choice["finish_reason"]
    for key in ("content", "reasoning_content"):
        assert "".join(delta.get(key, "") for delta in deltas) == (message.get(key) or "")
    calls = [call for delta in deltas for call in delta.get("tool_calls", [])]
    wanted = [call["function"] for call in message.get("tool_calls", [])]
    assert [(call["index"], call["function"]) for call in calls] == list(enumerate(wanted))
    older_calls = [delta["function_call"] for delta in deltas if "function_call" in delta]
    assert (older_calls or [None]) == [message.get("function_call")]
    return choice


def prompt_of(server, **fields):
    _, response = ask(server, "/tokenize", {"messages": [user("Hi")]} | fields)
    return ask(server, "/detokenize", {"tokens": response["tokens"]})[1]["prompt"]


def names_called(choice):
    return [call["function"]["name"] for call in choice["message"]["tool_calls"]]


def test_reasoning_comes_apart_from_the_content(server):
    message = chat(server, user("@think"))["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm, so.", "It is four.")
    assert "reasoning_content" not in chat(server, user("@booked"))["message"]


def test_flags_keep_the_thinking_in_the_content_or_switch_it_off(folder):
    with serving("-l", 2048, "--no-separate-reasoning", "--no-think", folder=folder) as server:
        message = chat(server, user("@think"), reasoning_effort="high")["message"]
        assert message["content"] == "".join(THOUGHT) + "It is four."
        assert "reasoning_content" not in message
        assert "</think>" in prompt_of(server, chat_template_kwargs={"greeting": "Hey"})
        assert ask(server, "/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200


def test_variables_and_the_effort_reach_the_template(server):
    off = prompt_of(server, chat_template_kwargs={"enable_thinking": False})
    assert "</think>" in off and "</think>" not in prompt_of(server)
    assert prompt_of(server, reasoning_effort="none") == off
    both = {"reasoning_effort": "low", "chat_template_kwargs": {"greeting": "Hey "}}
    assert prompt_of(server, **both).startswith("Hey low")
    body = {"messages": [user("Hi")], "max_tokens": 1, "reasoning_effort": "none"}
    usage = ask(server, CHAT, body)[1]["usage"]
    assert usage["prompt_tokens"] == ask(server, "/tokenize", body)[1]["count"]


def test_a_response_format_binds_the_answer_and_allows_a_call(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SUM}}
    message = chat(server, user("@sum"), response_format=wanted, tools=TOOLS)["message"]
    assert (message["reasoning_content"], json.loads(message["content"])) == ("Hm, so.", {"sum": 4})
    one = {"response_format": wanted, "tools": TOOLS, "parallel_tool_calls": False}
    assert names_called(chat(server, user("@call"), **one)) == ["book"]


def test_calls_can_be_sent_back_as_they_came(server):
    choice = chat(server, user("@call"), tools=TOOLS)
    assert (choice["finish_reason"], names_called(choice)) == ("tool_calls", ["book", "pay"])
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "@booked"}
        for call in choice["message"]["tool_calls"]
    ]
    answer = chat(server, user("@call"), choice["message"], *results, tools=TOOLS)
    assert (answer["finish_reason"], answer["message"]["content"]) == ("stop", "Done.")


def test_the_older_functions(server):
    choice = chat(server, user("@call"), functions=[BOOK])
    assert choice["finish_reason"] == "function_call" and "tool_calls" not in choice["message"]
    assert choice["message"]["function_call"] == {"name": "book", "arguments": '{"nights": 3}'}
    result = {"role": "function", "name": "book", "content": "@booked"}
    history = [user("@call"), choice["message"], result]
    prompt = prompt_of(server, messages=history, functions=[BOOK])
    assert '"nights": 3}}\n</tool_call>' in prompt and "<tool_response>" in prompt
    forced = chat(
        server, user("@booked"), functions=[{"name": "pay"}], function_call={"name": "pay"}
    )
    assert forced["message"]["function_call"]["name"] == "pay"


def test_allowed_tools_narrow_the_choice(server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    choice = chat(
        server, user("@call"), tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False
    )
    assert names_called(choice) == ["pay"]


def test_a_last_message_is_continued_only_on_request(server):
    messages = [user("@think"), {"role": "assistant", "content": "It is"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(server, *messages, **fields)["message"]["content"] == " four."
    assert chat(server, *messages)["message"]["content"] == "It is four."


def test_a_suffix_is_filled_up_to(server, model):
    reply = server.client.completions.create(model="any", prompt="return ", suffix="\n")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("a + b", "stop")
    with serving_here(model) as other:
        assert ask(other, "/v1/completions", {"prompt": "a", "suffix": "b"})[0] == 400


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"reasoning_effort": "lots"}, "reasoning_effort is 'lots'"),
        ({"chat_template_kwargs": 1}, "chat_template_kwargs is 1"),
        ({"modalities": ["text", "audio"]}, "only text"),
        ({"add_generation_prompt": False}, "unless continue_final_message"),
        ({"functions": [BOOK], "tools": TOOLS}, "only one"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused_by_name(server, fields, named):
    status, response = ask(server, CHAT, {"messages": [user("Hi")]} | fields)
    assert status == 400 and named in response["error"]["message"]
