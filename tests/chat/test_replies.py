"""Reasoning and tool calls through the whole engine, with models that say what they are told to."""

import json
import logging
import uuid

import pytest
import scripted_model
from helpers import GPTQ, TEMPLATES

import exlkit
from exlkit import PromptTooLongError, RequestError

HOTEL = {
    "type": "object",
    "properties": {
        "room": {"type": "string", "enum": ["101"]},
        "nights": {"enum": [3], "type": "integer"},
    },
    "required": ["room", "nights"],
}
BOOK = {"type": "function", "function": {"name": "book", "parameters": HOTEL}}
PAY = {"type": "function", "function": {"name": "pay", "description": "Pays the bill"}}
TOOLS = [BOOK, PAY]
BOOKED = ("book", {"room": "101", "nights": 3})
ARGUMENTS = json.dumps(BOOKED[1])
ANSWER = {"properties": {"sum": {"const": 4}}, "required": ["sum"], "type": "object"}
ANSWER["additionalProperties"] = False

END, START = "<|im_end|>", "assistant\n"
CHATML = [END, "<|im_start|>"]
HERMES_CALL = f'\n{{"name": "book", "arguments": {ARGUMENTS}}}\n'
THOUGHT = ["<think>", "\nHm", ", so.\n", "</think>", "\n\n"]
HERMES_SCRIPTS = {
    "@plain": [[START, "It is", " four.", END]],
    "@think": [[START, *THOUGHT, "It is", " four.", END]],
    "@cut": [[START, "<thi", "nk>Hm</", "thi", "nk>It is", " four.", END]],
    "@sum": [[START, *THOUGHT, '{"sum": 4}', END]],
    "@call": [[START, *THOUGHT, "Wait.\n", "<tool_call>", HERMES_CALL, "</tool_call>", END]],
    "@draft": [
        [START, "<think>", "<tool_call>", HERMES_CALL, "</tool_call>", "</think>", "No.", END]
    ],
    "@two": [
        [START, "<tool_call>", HERMES_CALL, "</tool_call>", '\n<tool_call>{"name": "pay"}', END]
    ],
    "@only": [[START, "<tool_call>", HERMES_CALL, "</tool_call>", END]],
}
XML_CALL = "\n<function=book>\n<parameter=room>\n101\n</parameter>\n<parameter=nights>\n3\n"
# For each template: its special tokens, the prompt's last piece, and a reply with both calls.
STYLES = {
    "chatml-tools": (CHATML, START, HERMES_SCRIPTS["@two"][0][1:-1]),
    "xml-calls": (
        CHATML,
        START,
        [
            "<tool_call>",
            XML_CALL,
            "</parameter>\n</function>\n",
            "</tool_call>",
            "<function=pay></function>",
        ],
    ),
    "one-call-a-turn": (
        ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"],
        "\n\n",
        ["<|python_tag|>", f'{{"name": "book", "parameters": {ARGUMENTS}}}', '; {"name": "pay"}'],
    ),
    "inst-tools": (
        ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[/TOOL_RESULTS]"],
        "[/INST]",
        ["[TOOL_CALLS]", f'[{{"name": "book", "arguments": {ARGUMENTS}}}, {{"name": "pay"}}]'],
    ),
    "inst-args": (
        ["</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[/TOOL_RESULTS]"],
        "[/INST]",
        ["[TOOL_CALLS]", "book", "[ARGS]", ARGUMENTS + "[TOOL_", "CALLS]pay{}"],
    ),
    "alternating": (["</s>"], " [/INST]", HERMES_SCRIPTS["@two"][0][1:-1]),
}


def load_scripted(tmp_path_factory, template, scripts, special):
    source = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    folder = tmp_path_factory.mktemp("scripted") / "model"
    scripted_model.build(folder, source, scripts, special, do_sample=False)
    return exlkit.load(folder, backend="cpu", context=2048, threads=1)


@pytest.fixture(scope="module", params=["plain tags", "special tags"])
def thinker(request, tmp_path_factory):
    special = CHATML
    if request.param == "special tags":
        special = [*CHATML, "<think>", "</think>", "<tool_call>", "</tool_call>"]
    with load_scripted(tmp_path_factory, "chatml-tools", HERMES_SCRIPTS, special) as model:
        yield model


@pytest.fixture(scope="module", params=STYLES)
def caller(request, tmp_path_factory):
    special, start, calls = STYLES[request.param]
    end = special[0]
    scripts = {
        "@calls": [[start, *calls, end]],
        "@sum": [[start, '{"sum": 4}', end]],
        "@booked": [[last, "Done.", end] for last in {start, "[/TOOL_RESULTS]"}],
    }
    if request.param == "chatml-tools":
        special = [*special, "<think>"]
    with load_scripted(tmp_path_factory, request.param, scripts, special) as model:
        yield model


def user(text):
    return {"role": "user", "content": text}


def ask(model, prompt, **options):
    """Generate, and check that the chunks add up to the result."""
    messages = [user(prompt)] if isinstance(prompt, str) else prompt
    stream = model.stream(messages, **{"max_tokens": 200} | options)
    chunks = list(stream)
    result = stream.result
    for field in ("text", "content", "reasoning"):
        assert "".join(getattr(chunk, field) for chunk in chunks) == getattr(result, field)
    assert [call for chunk in chunks for call in chunk.tool_calls] == result.tool_calls
    return result


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def prompt_of(model, result):
    return model.tokenizer.decode(result.prompt_token_ids, decode_special_tokens=True)


def test_reasoning_is_apart_from_content(thinker):
    result = ask(thinker, "@think")
    assert (result.reasoning, result.content) == ("Hm, so.", "It is four.")
    assert result.text == thinker.tokenizer.decode(result.token_ids)
    assert result.message == {
        "role": "assistant",
        "content": "It is four.",
        "reasoning_content": "Hm, so.",
    }
    cut = ask(thinker, "@cut")
    assert (cut.reasoning, cut.content) == ("Hm", "It is four.")
    assert ask(thinker, "@plain").message == {"role": "assistant", "content": "It is four."}


def test_reasoning_can_stay_in_the_content(thinker):
    result = ask(thinker, "@think", separate_reasoning=False)
    assert (result.reasoning, result.content) == ("", "".join(THOUGHT) + "It is four.")
    assert json.loads(ask(thinker, "@think", separate_reasoning=False, schema=ANSWER).text)


def test_a_raw_prompt_is_not_parsed(thinker):
    result = thinker.generate(f"@cut {START}")
    assert result.content == result.text == "<think>Hm</think>It is four."


def test_text_that_a_stop_holds_back_keeps_its_side_of_a_tag(thinker):
    result = ask(thinker, "@think", stop=["so.\nnever", "four"])
    assert (result.reasoning, result.content, result.finish_reason) == ("Hm, so.", "It is ", "stop")


def test_a_template_may_open_the_thinking(tmp_path_factory):
    scripts = {"@sum": [["<think>\n", "Hm.", "</think>", "It is", END], ["</think>", '{"sum": 4}']]}
    with load_scripted(tmp_path_factory, "opens-thinking", scripts, CHATML) as model:
        result = ask(model, "@sum")
        assert (result.reasoning, result.content) == ("Hm.", "It is")
        result = ask(model, "@sum", schema=ANSWER)
        assert (result.reasoning, result.content) == ("Hm.", '{"sum": 4}')


def test_variables_reach_the_template(thinker):
    result = ask(thinker, "@think", chat_template_kwargs={"enable_thinking": False})
    assert prompt_of(thinker, result).endswith("<think>\n\n</think>\n\n")
    assert (result.reasoning, result.content) == ("", "It is four.")
    with pytest.raises(RequestError, match="messages"):
        ask(thinker, "@think", chat_template_kwargs={"messages": []})


@pytest.mark.parametrize(
    ("constraint", "answers"),
    [
        ({"schema": ANSWER}, ['{"sum": 4}', '{"sum":4}']),
        ({"choices": ["yes", "no"]}, ["yes", "no"]),
        ({"regex": "[45]"}, ["4", "5"]),
        ({"grammar": 'root ::= "a" | "b"'}, ["a", "b"]),
    ],
)
def test_a_constraint_binds_the_answer_and_not_the_thinking(thinker, constraint, answers):
    result = ask(thinker, "@think", **constraint)
    assert result.reasoning == "Hm, so." and result.content in answers
    unthinking = {"chat_template_kwargs": {"enable_thinking": False}}
    assert ask(thinker, "@think", **constraint, **unthinking).text in answers


def test_a_model_that_does_not_think_is_bound_from_its_first_token(model):
    less_than = {model.tokenizer.token_to_id("<"): 100}
    assert ask(model, "Hi", choices=["yes"], logit_bias=less_than).text == "yes"


def test_a_banned_string_rewinds_the_thinking_under_a_schema(thinker):
    result = ask(thinker, "@sum", schema=ANSWER, banned_strings=["Hm, so"], max_tokens=8)
    assert result.reasoning and "Hm, so" not in result.text


def test_a_call_after_thinking(thinker):
    result = ask(thinker, "@call", tools=TOOLS)
    assert (result.reasoning, result.content, calls_of(result)) == ("Hm, so.", "Wait.", [BOOKED])
    assert result.message["tool_calls"] == [
        {
            "id": result.tool_calls[0].id,
            "type": "function",
            "function": {"name": "book", "arguments": ARGUMENTS},
        }
    ]
    drafted = ask(thinker, "@draft", tools=TOOLS)
    assert (drafted.content, drafted.tool_calls) == ("No.", []) and "book" in drafted.reasoning
    forced = ask(thinker, "@think", tools=TOOLS, tool_choice="pay")
    assert (forced.reasoning, forced.content, calls_of(forced)) == ("Hm, so.", "", [("pay", {})])


def test_tools_with_a_schema_give_a_call_or_an_answer(thinker):
    called = ask(thinker, "@only", tools=TOOLS, schema=ANSWER)
    assert (called.content, calls_of(called)) == ("", [BOOKED])
    unscripted = ask(thinker, "@plain", tools=TOOLS, schema=ANSWER)
    assert not unscripted.reasoning
    answered = ask(thinker, "@sum", tools=TOOLS, schema=ANSWER)
    assert (answered.content, answered.tool_calls) == ('{"sum": 4}', [])


def test_tool_choice_none_lists_and_reads_no_tools(thinker):
    result = ask(thinker, "@only", tools=TOOLS, tool_choice="none")
    assert not result.tool_calls and "Pays the bill" not in prompt_of(thinker, result)


def test_calls_are_read_and_can_be_sent_back(caller):
    result = ask(caller, "@calls", tools=TOOLS)
    assert (result.content, calls_of(result)) == ("", [BOOKED, ("pay", {})])
    assert "Pays the bill" in prompt_of(caller, result)
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"@booked by {call.name}"}
        for call in result.tool_calls
    ]
    chat = [user("@calls"), result.message, *results]
    for options in ({"tools": TOOLS}, {}):
        answer = ask(caller, json.loads(json.dumps(chat)), **options)
        assert answer.content == "Done."
        prompt = prompt_of(caller, answer)
        assert "101" in prompt.partition("@calls")[2].partition("by book")[0]
        assert "by pay" in prompt


def test_ids_from_elsewhere_and_empty_replies_can_be_sent_back(caller):
    call = {"id": "call_1", "type": "function", "function": {"name": "pay", "arguments": ""}}
    chat = [
        *(user("Hi"), {"role": "assistant", "content": ""}, user("Pay")),
        {"role": "assistant", "content": "Paying.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "@booked"},
    ]
    assert ask(caller, chat, tools=TOOLS).content == "Done."


def test_one_call_ends_the_reply_unless_calls_may_be_parallel(caller):
    result = ask(caller, "@calls", tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(result), result.finish_reason) == ([BOOKED], "stop")


def test_a_call_can_be_forced(caller):
    named = {"type": "function", "function": {"name": "book"}}
    unthinking = {"enable_thinking": False}
    for seed in range(2):
        options = {"temperature": 1, "seed": seed, "chat_template_kwargs": unthinking}
        result = ask(caller, "Hi", tools=TOOLS, tool_choice=named, **options)
        assert (result.content, calls_of(result)) == ("", [BOOKED])
    result = ask(caller, "@sum", tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert result.tool_calls and not result.content


def test_an_answer_in_a_schema_is_open_beside_the_tools(caller):
    result = ask(caller, "@sum", tools=TOOLS, schema=ANSWER)
    assert (result.content, result.tool_calls) == ('{"sum": 4}', [])


def tool_taking(value_schema, **fields):
    parameters = {"properties": {"a": value_schema}, "required": ["a"]}
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **fields}}


@pytest.mark.parametrize(
    "value_schema",
    [
        {"type": "array", "items": {"const": 1}, "maxItems": 2, "uniqueItems": True},
        {"type": "string", "enum": ["x"], "pattern": "(?!y)x"},
    ],
)
def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(caller, value_schema):
    result = ask(caller, "Hi", tools=[tool_taking(value_schema)], tool_choice="f")
    assert calls_of(result)[0][1]["a"] in ([], [1], [1, 1], "x")
    with pytest.raises(RequestError, match="schemas cannot be enforced"):
        ask(caller, "Hi", tools=[tool_taking(value_schema, strict=True)], tool_choice="f")


def test_a_strict_tool_takes_pydantic_s_formats_or_says_what_to_leave_out(caller):
    tool = tool_taking({"type": "string", "format": "uuid4"}, strict=True)
    ((_, arguments),) = calls_of(ask(caller, "Hi", tools=[tool], tool_choice="f"))
    assert uuid.UUID(arguments["a"]).version == 4

    tool = tool_taking({"type": "string", "format": "file-path"}, strict=True)
    with pytest.raises(RequestError, match=r"enforced: Unknown format: file-path\. Leave that out"):
        ask(caller, "Hi", tools=[tool], tool_choice="f")


def test_a_format_that_cannot_hold_costs_a_lenient_tool_none_of_its_limits(caller):
    tool = tool_taking({"type": "string", "format": "uuid4", "minLength": 3, "maxLength": 3})
    ((_, arguments),) = calls_of(ask(caller, "Hi", tools=[tool], tool_choice="f"))
    assert len(arguments["a"]) == 3


LOOKAHEAD = {"type": "string", "enum": ["x"], "pattern": "(?!y)x"}


@pytest.mark.parametrize(
    ("value_schema", "allowed"),
    [
        ({"$ref": "#/$defs/Colour"}, ["red"]),
        ({"anyOf": [{"const": 7}, {"type": "null"}]}, [7, None]),
        ({"oneOf": [{"$ref": "#/$defs/Colour"}, LOOKAHEAD]}, ["red", "x"]),
        ({"$ref": "#/$defs/Absent", "enum": [3]}, [3]),
    ],
)
def test_a_bad_pattern_leaves_the_other_values_enforced(caller, value_schema, allowed):
    parameters = {
        "properties": {"a": value_schema, "b": LOOKAHEAD},
        "required": ["a"],
        "$defs": {"Colour": {"enum": ["red"]}},
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    result = ask(caller, "Hi", tools=[tool], tool_choice="f")
    assert calls_of(result)[0][1]["a"] in allowed


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"input_schema": {"required": ["city"]}}, "The tool 'f'.*Rename that to"),
        ({"parameters": {"city": "string"}}, "The tool 'f'.*would allow any JSON"),
    ],
)
def test_a_forced_tool_whose_schema_would_be_ignored_is_refused(caller, fields, message):
    tool = {"type": "function", "function": {"name": "f", **fields}}
    with pytest.raises(RequestError, match=message):
        ask(caller, "Hi", tools=[tool], tool_choice="f")


def test_two_different_tools_of_one_name_get_a_warning(caller, caplog):
    first, second = tool_taking({"const": 1}), tool_taking({"const": 2})
    caller.encode([user("Hi")], tools=[first, first])
    assert "replaces" not in caplog.text
    caller.encode([user("Hi")], tools=[first, second])
    assert "tools[1] replaces an earlier tool" in caplog.text


def test_a_forced_call_in_tags_takes_any_text_for_a_string(tmp_path_factory):
    reply = ["<tool_call>", "\n<function=f>\n<parameter=a>\n", '1 < "2"\n', "</parameter>"]
    scripts = {"@f": [[START, *reply, "\n</function>\n</tool_call>", END]]}
    with load_scripted(tmp_path_factory, "xml-calls", scripts, CHATML) as model:
        result = ask(model, "@f", tools=[tool_taking({"type": "string"})], tool_choice="f")
        assert calls_of(result) == [("f", {"a": '1 < "2"'})]


def test_a_template_with_an_unknown_style_lists_tools_until_tool_choice_is_given(caplog):
    template = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    with exlkit.load(GPTQ, chat_template=template, context=1024) as model:
        with caplog.at_level(logging.WARNING):
            prompt = model.tokenizer.decode(model.encode([user("Hi")], tools=[PAY]))
        assert prompt == json.dumps([PAY]) + "Hi" and 'tool_choice="auto"' in caplog.text
        listed = model.encode([user("Hi")], tools=[PAY], tool_choice="auto")
        assert model.tokenizer.decode(listed).startswith("You can call these functions")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"type": "function"}]}, r"tools\[0\]"),
        ({"tools": TOOLS, "tool_choice": "cook"}, "tool_choice is 'cook'"),
        ({"tool_choice": "required"}, "tool_choice is 'required'"),
        ({"tools": TOOLS, "tool_choice": "pay", "token_healing": True}, "token_healing"),
        ({"continue_final_message": True}, "role is 'user'"),
        ({"suffix": "x"}, "suffix"),
    ],
)
def test_bad_options_for_a_chat(model, options, message):
    with pytest.raises(RequestError, match=message):
        model.generate([user("Hi")], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"tools": TOOLS},
        {"tool_choice": "required"},
        {"continue_final_message": True},
        {"chat_template_kwargs": {"a": 1}},
    ],
)
def test_a_raw_prompt_refuses_the_options_of_a_chat(model, options):
    with pytest.raises(RequestError, match=f"{next(iter(options))}.*chat"):
        model.generate("Hi", **options)


def test_tools_and_variables_count_toward_the_size_limit(model):
    long = "x" * 2_000_000
    for options in (
        {"tools": [{"name": "f", "description": long}]},
        {"chat_template_kwargs": {"a": long}},
    ):
        with pytest.raises(PromptTooLongError, match="characters"):
            model.generate([user("Hi")], **options)


def test_a_reply_cut_off_while_thinking_or_answering_can_be_continued(thinker):
    for length in (2, 3, 6):
        start = ask(thinker, "@think", max_tokens=length)
        rest = ask(thinker, [user("@think"), start.message], continue_final_message=True)
        assert start.content + rest.content == "It is four."
        assert (start.reasoning + rest.reasoning).strip() == "Hm, so."


def test_without_the_option_a_new_turn_starts(thinker):
    chat = [user("@plain"), {"role": "assistant", "content": "It is"}]
    assert ask(thinker, chat).content == "It is four."
    assert ask(thinker, chat, continue_final_message=True).content == " four."
