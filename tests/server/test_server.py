"""A real server process on loopback, with the official client."""

import asyncio
import json
import random
import re

import jsonschema
import openai
import pytest
from helpers import GPTQ, backend_of, copy_of, worker_of
from schemas import SCHEMAS
from servers import ask, await_health, send, serving, serving_here

import exlkit

HI = [{"role": "user", "content": "Hi"}]
SHORT = {"model": "any", "max_tokens": 12, "seed": 4}
ENDLESS = {"prompt": "Hi", "ignore_eos": True}
TOOLS = [
    {"type": "function", "function": {"name": "person", "parameters": SCHEMAS[0]}},
    {"type": "function", "function": {"name": "segment", "parameters": SCHEMAS[7]}},
    {"type": "function", "function": {"name": "now"}},
]
CHATML = (GPTQ / "chat_template.jinja").read_text(encoding="utf-8")


def test_chat_whole_and_streamed(server, model):
    wanted = model.generate(HI, max_tokens=12, seed=4, min_p=0.2)
    create, extra = server.client.chat.completions.create, {"extra_body": {"min_p": 0.2}}
    whole = create(messages=HI, **SHORT, **extra)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        wanted.text,
        "length",
    )
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        len(wanted.prompt_token_ids),
        12,
    )
    assert whole.timings["decode_tokens_per_second"] > 0

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    options = {"max_completion_tokens": 12, "stream_options": {"include_usage": True}}
    *chunks, last = create(model="any", messages=parts, seed=4, stream=True, **options, **extra)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted.text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert [one.id for one in server.client.models.list()] == [GPTQ.name]


def test_completions_with_several_prompts_and_choices(server, model):
    found = server.client.completions.create(prompt=["a", [5, 6]], n=2, **SHORT)
    wanted = [model.generate(p, max_tokens=12, seed=s).text for p in ("a", [5, 6]) for s in (4, 5)]
    assert [choice.text for choice in found.choices] == wanted and found.usage.prompt_tokens == 3
    texts = ["", ""]
    for chunk in server.client.completions.create(prompt="a", n=2, stream=True, echo=True, **SHORT):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == ["a" + text for text in wanted[:2]]


def test_stop_bias_and_logprobs(server, model):
    wanted = model.generate(HI, max_tokens=12, seed=4, logprobs=2)
    create = server.client.chat.completions.create
    (choice,) = create(messages=HI, stop=wanted.text[5:9], **SHORT).choices
    assert (choice.message.content, choice.finish_reason) == (wanted.text[:5], "stop")
    assert create(messages=HI, logit_bias={"2": 100}, **SHORT).choices[0].finish_reason == "stop"
    content = (
        create(messages=HI, logprobs=True, top_logprobs=2, **SHORT).choices[0].logprobs.content
    )
    assert [one.logprob for one in content] == [one.logprob for one in wanted.logprobs]
    assert bytes(b for one in content for b in one.bytes).decode(errors="replace") == wanted.text
    assert [top.logprob for top in content[0].top_logprobs] == list(wanted.logprobs[0].top.values())
    old = server.client.completions.create(prompt=wanted.prompt_token_ids, logprobs=2, **SHORT)
    assert old.choices[0].logprobs.token_logprobs == [one.logprob for one in content]


def test_the_clients_stream_helper_collects_each_choices_logprobs_once(server):
    request = {"messages": HI, "logprobs": True, "n": 2, **SHORT, "max_tokens": 40}
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for found, wanted in zip(streamed.choices, whole.choices, strict=True):
        tokens = [[one.token for one in choice.logprobs.content] for choice in (found, wanted)]
        assert tokens[0] == tokens[1]


def test_streamed_choices_begin_in_order_even_if_the_first_holds_its_text(server, model):
    held = model.generate(HI, max_tokens=12, seed=4).text + "!"
    request = {"messages": HI, "n": 3, "stop": held, **SHORT}
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [[choice.message.content for choice in reply.choices] for reply in (streamed, whole)]
    assert texts[0] == texts[1]


def test_a_request_can_switch_off_the_servers_logprobs():
    with serving("--logprobs", 2) as server:
        create = server.client.chat.completions.create
        assert create(messages=HI, **SHORT).choices[0].logprobs
        assert create(messages=HI, logprobs=False, **SHORT).choices[0].logprobs is None


def test_response_format(server):
    create = server.client.chat.completions.create
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS[9]}}
    reply = create(model="any", messages=HI, response_format=wanted).choices[0]
    jsonschema.validate(json.loads(reply.message.content), SCHEMAS[9])
    cut = create(messages=HI, response_format={"type": "json_object"}, **SHORT).choices[0]
    assert cut.message.content.startswith("{")


@pytest.mark.parametrize(
    "template",
    [None, "{{ tools | tojson }} <tool_call>" + CHATML, "{{ tools | tojson }} ipython" + CHATML],
    ids=["no tools in the template", "hermes", "llama 3"],
)
def test_required_and_named_tool_calls(template):
    with (
        exlkit.load(GPTQ, backend="cpu", context=4096, chat_template=template) as model,
        serving_here(model) as server,
    ):
        chat, request = (
            server.client.chat.completions,
            {"model": "any", "messages": HI, "tools": TOOLS},
        )
        named = {"type": "function", "function": {"name": "segment"}}
        for seed, choice in enumerate(["required"] * 3 + [named]):
            options = {"seed": seed, "tool_choice": choice, "parallel_tool_calls": choice == named}
            (whole,) = chat.create(**request, **options).choices
            (call,) = whole.message.tool_calls
            assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
            (tool,) = [
                one["function"] for one in TOOLS if one["function"]["name"] == call.function.name
            ]
            jsonschema.validate(json.loads(call.function.arguments), tool.get("parameters", {}))
            with chat.stream(**request, **options) as stream:
                (streamed,) = stream.get_final_completion().choices
            assert streamed.finish_reason == "tool_calls"
            assert streamed.message.tool_calls[0].function.arguments == call.function.arguments
        assert call.function.name == "segment"
        result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
        answered = {"messages": [*HI, whole.message, result], "extra_body": {"ignore_eos": True}}
        again = chat.create(**request | SHORT | answered)
        assert again.choices[0].finish_reason == "length"


def test_several_calls_and_the_limit_to_one(server, model):
    (newline,) = model.tokenizer.encode("\n")
    request = {"model": "any", "messages": HI, "tools": TOOLS[2:], "tool_choice": "required"}
    request |= {"logit_bias": {newline: 100}, "max_tokens": 200}
    (many,) = server.client.chat.completions.create(**request).choices
    assert len({call.id for call in many.message.tool_calls}) > 1 and many.finish_reason == "length"
    (one,) = server.client.chat.completions.create(**request, parallel_tool_calls=False).choices
    assert len(one.message.tool_calls) == 1 and one.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("[" * 100_000, "nested"),
        ('{"a":' * 70 + "1" + "}" * 70, "nested"),
        ({}, "messages is missing"),
        ({"messages": HI, "temprature": 1}, "Did you mean temperature"),
        ({"messages": HI, "top_p": 2}, "top_p is 2"),
        ({"messages": HI, "n": 17}, "at most 16"),
        ({"messages": HI, "stream": "yes"}, "stream"),
        ({"messages": HI, "tools": [1]}, "tools[0]"),
        ({"messages": HI, "tool_choice": "required"}, "tool_choice"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool call"),
        ({"messages": HI, "schema": {"uniqueItems": True}, "stream": True}, "uniqueItems"),
        ({"messages": HI, "chat_template": "x"}, "no option named chat_template"),
        ({"messages": HI, "schema": str(GPTQ / "config.json")}, "should be a JSON Schema"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_requests(server, body, named):
    status, answer = ask(server, "/v1/chat/completions", body)
    assert status == 400 and answer["error"]["type"] == "invalid_request_error"
    assert named in answer["error"]["message"]


def test_limits_and_wrong_routes(server):
    with pytest.raises(openai.BadRequestError, match=r"100001 tokens.*100000") as raised:
        server.client.completions.create(prompt=[5] * 100_001, **SHORT)
    assert raised.value.code == "context_length_exceeded"
    assert ask(server, "/v1/completions", "", Content_Length="999999999")[0] == 413
    assert ask(server, "/v1/completions", iter([b" " * 2**20] * 32 + [b" "]))[0] == 413
    for path, status in [("/v1/embeddings", 404), ("/v1/completions", 405), ("/docs", 404)]:
        found, body = ask(server, path)
        assert found == status and path in body["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_disconnects_empty_it(server, stream):
    body = ENDLESS | {"n": 10, "stream": stream}
    unread = [send(server, "/v1/completions", body) for _ in range(4)]
    await_health(server, running=40)
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(prompt="a", **SHORT)
    for connection in unread:
        connection.close()
    health = await_health(server, status="ok", running=0, waiting=0, open_sequences=0)
    assert health["free_pages"] == health["pages"]


def test_32_clients_of_which_a_third_leave(server, model):
    rng, options = random.Random(0), {"max_tokens": 60, "seed": 1}
    leaving = {number: rng.randint(1, 20) for number in rng.sample(range(32), 11)}

    async def read(client, number):
        limits = {"seed": 1} if number in leaving else options
        messages, pieces = [{"role": "user", "content": f"Client {number}"}], []
        request = {"model": "any", "messages": messages, "extra_body": {"ignore_eos": True}}
        async with await client.chat.completions.create(stream=True, **request, **limits) as stream:
            async for chunk in stream:
                pieces.append(chunk.choices[0].delta.content or "")
                if len(pieces) == leaving.get(number):
                    break
        return messages, "".join(pieces)

    async def read_all():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(**server.access, http_client=direct) as client:
            return await asyncio.gather(*(read(client, number) for number in range(32)))

    for number, (messages, text) in enumerate(asyncio.run(read_all())):
        alone = model.generate(messages, ignore_eos=True, **options).text
        assert alone.startswith(text) if number in leaving else text == alone
    health = await_health(server, running=0, waiting=0, open_sequences=0)
    assert health["free_pages"] == health["pages"]


def test_a_broken_template_is_reported_at_start_up_and_to_chats(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    (folder / "chat_template.jinja").write_text("\n\n{% endfor %}")
    with serving(folder=folder) as server:
        assert server.client.completions.create(prompt="a", **SHORT).choices[0].text
        status, body = ask(server, "/v1/chat/completions", {"messages": HI})
        assert status == 400 and body["error"]["message"] in server.log
        assert re.search(r"chat_template\.jinja.*line 3.*--chat-template", server.log)


def test_sigterm_tells_open_streams_and_exits():
    with serving("-l", 100_000) as server:
        request = {"model": "any", "prompt": "Hi", "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(stream=True, **request)
        next(stream)
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.process.wait(30) == 0


def test_health_follows_the_engine(model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(backend_of(model), "forward", lambda spans: 1 / 0)
        with pytest.raises(Exception, match="ZeroDivision"):
            model.generate("a")
    assert "ZeroDivision" in worker_of(model).problem()
    model.generate("a", max_tokens=2, ignore_eos=True)
    assert worker_of(model).problem() is None
