"""A reply is split into the same parts however its text is cut."""

import json
import random
from itertools import pairwise

import pytest

from exlkit.chat.parser import ReplyParser
from exlkit.chat.reasoning import KNOWN_TAGS, Thinking
from exlkit.chat.reply_format import ReplyFormat
from exlkit.chat.styles.hermes import HermesStyle
from exlkit.chat.styles.llama import LlamaStyle
from exlkit.chat.styles.mistral import MistralArgsStyle, MistralListStyle
from exlkit.chat.styles.qwen_coder import QwenCoderStyle

HERMES, LLAMA, CODER = HermesStyle(), LlamaStyle(), QwenCoderStyle()
MISTRAL, MISTRAL_ARGS = MistralListStyle(), MistralArgsStyle()
BOOKING = {
    "$defs": {"Code": {"type": "string"}},
    "properties": {
        "room": {"type": "string"},
        "nights": {"type": "integer"},
        "late": {"type": "boolean"},
        "guests": {"type": "array"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/Code"},
        "floor": {"enum": ["1", 2]},
    },
}
FUNCTIONS = {"f": {"name": "f"}, "g": {"name": "g"}, "book": {"parameters": BOOKING}}
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
F, G = ("f", {"a": "</tool_call>"}), ("g", {})


def parse(pieces, reply_format):
    parser = ReplyParser(reply_format)
    parts = [*map(parser.push, pieces), parser.push("", is_last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.tool_calls]
    reasoning = "".join(part.reasoning for part in parts)
    return reasoning, "".join(part.content for part in parts), calls


def parse_every_way(reply, cuttings=15, **fields):
    reply_format = ReplyFormat(**fields)
    whole = parse([reply], reply_format)
    assert parse(reply, reply_format) == whole
    rng = random.Random(0)
    for _ in range(cuttings):
        cuts = sorted(rng.choices(range(len(reply) + 1), k=rng.randrange(8)))
        pieces = [reply[start:end] for start, end in pairwise([0, *cuts, len(reply)])]
        assert parse(pieces, reply_format) == whole, pieces
    return whole


@pytest.mark.parametrize(
    ("thinking", "reply", "reasoning", "content"),
    [
        (Thinking.OPTIONAL, "<think>Hm.</think>It is four.", "Hm.", "It is four."),
        (Thinking.OPTIONAL, "\n<think>\nA\n\nB\n</think>\n\n  C\n", "A\n\nB", "  C\n"),
        (Thinking.OPTIONAL, "<think>\n\n</think>\n\nFour", "", "Four"),
        (Thinking.OPTIONAL, "<think>Cut off\n</thi", "Cut off\n</thi", ""),
        (Thinking.OPTIONAL, "<think>a</think>b</think><think>", "a", "b</think><think>"),
        (Thinking.OPTIONAL, " Write <think>x</think>", "", " Write <think>x</think>"),
        (Thinking.OPTIONAL, " <thin", "", " <thin"),
        (Thinking.OPTIONAL, "<|START_RESPONSE|>Four", "", "Four"),
        (Thinking.OPENED, "Hm.\n</think>\n\nFour", "Hm.", "Four"),
        (Thinking.OPENED, "<think>Hm.</think>Four", "Hm.", "Four"),
        (Thinking.RESUMED, "\nand so</think>Four", "\nand so", "Four"),
        (Thinking.OVER, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning(thinking, reply, reasoning, content):
    assert parse_every_way(reply, thinking=thinking) == (reasoning, content, [])
    if reasoning:
        assert parse_every_way(reply, thinking=thinking, separate_reasoning=False) == (
            "",
            reply,
            [],
        )


@pytest.mark.parametrize("tags", KNOWN_TAGS)
def test_a_call_drafted_while_thinking_is_no_call(tags):
    thought = f"{tags.opening}Say {CALL}{tags.closing}"
    fields = {"functions": FUNCTIONS, "thinking_tags": tags}
    assert parse_every_way(f"{thought}No.", **fields) == (f"Say {CALL}", "No.", [])
    assert parse_every_way(f"{thought}\n\n{CALL}", **fields) == (f"Say {CALL}", "", [F])
    assert parse_every_way(thought + CALL, **fields, separate_reasoning=False) == ("", thought, [F])


@pytest.mark.parametrize(
    ("style", "reply", "content", "calls"),
    [
        (HERMES, f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", [F, F]),
        (HERMES, f"{CALL} Done", "Done", [F]),
        (HERMES, f"First.\n{CALL}Then.", "First.\nThen.", [F]),
        (HERMES, f"<tool_call> is a tag. {CALL}", "<tool_call> is a tag.", [F]),
        (HERMES, f"<tool_call>{{{CALL}", "<tool_call>{", [F]),
        (HERMES, '<tool_call>{"name": "g"}', "", [G]),
        (HERMES, '<tool_call>{"name": "g", "arguments": "{}"}</tool_', "", [G]),
        (LLAMA, ' {"name": "g", "parameters": {}}', "", [G]),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "g"}; {"name": "g"}', "", [G, G]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "g"}, {"name": "g", "id": "abcdefghi"}]', "", [G, G]),
        (MISTRAL, 'So.[TOOL_CALLS]g[ARGS]{}[TOOL_CALLS]f{"a": 1}', "So.", [G, ("f", {"a": 1})]),
        (MISTRAL_ARGS, "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}", "", [G]),
        (CODER, "So.\n\n<tool_call>\n<function=g>\n</function>\n</tool_call>", "So.", [G]),
        (CODER, "<function=g></function>\n</tool_call><function=g></function> x", "x", [G, G]),
        (CODER, CALL, "", [F]),
    ],
)
def test_calls(style, reply, content, calls):
    assert parse_every_way(reply, style=style, functions=FUNCTIONS) == ("", content, calls)
    first_only = parse_every_way(reply, style=style, functions=FUNCTIONS, parallel_calls=False)
    assert first_only[2] == calls[:1]


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        (HERMES, "a < b <tool \n"),
        (HERMES, " \n"),
        (HERMES, '<tool_call>{"name": "unknown"}</tool_call>'),
        (HERMES, '<tool_call>{"name": ["f"]}</tool_call>'),
        (HERMES, 'x <tool_call>{"name": "f", "argu'),
        (HERMES, '<tool_call>{"name": "f"} and more'),
        # No client could send these back.
        (HERMES, '<tool_call>{"name": "f", "arguments": "not JSON"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1e999}}</tool_call>'),
        (HERMES, r'<tool_call>{"name": "f", "arguments": {"a": "\ud800"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 99 + "]" * 99 + "}}"),
        (LLAMA, 'Try {"name": "g", "parameters": {}} '),
        (LLAMA, '{"name": "Ada"} is JSON'),
        (MISTRAL, "[TOOL_CALLS][]"),
        (MISTRAL, '[TOOL_CALLS][{"name": "g"}, {"name": "unknown"}]'),
        (CODER, "<function=book><parameter=room>cut off"),
        (CODER, "<tool_call><function=unknown></function></tool_call>"),
    ],
)
def test_what_is_no_call_stays_text(style, reply):
    assert parse_every_way(reply, style=style, functions=FUNCTIONS) == ("", reply, [])


@pytest.mark.parametrize(
    ("style", "prose"),
    [
        (HERMES, "Use <tool_call> to call"),
        (HERMES, "Use <tool_call>{like this"),
        (HERMES, 'Use <tool_call>{"a\nb'),
        (LLAMA, '{"city": "Os'),
        (MISTRAL, "Use [TOOL_CALLS] to call"),
        (CODER, "Use <tool_call> or <function=NAME> to call"),
    ],
)
def test_prose_goes_on_streaming_after_a_stray_tag(style, prose):
    parser = ReplyParser(ReplyFormat(style=style, functions=FUNCTIONS))
    assert "".join(parser.push(character).content for character in prose) == prose


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("room", "101", "101"),
        ("room", "\n  two\n\nlines\n\n", "  two\n\nlines\n"),
        ("room", '{"a": null}', '{"a": null}'),
        ("nights", "3", 3),
        ("nights", "\n3\n", 3),
        ("nights", "three", "three"),
        ("late", "True", True),
        ("late", "false", False),
        ("guests", '["Ada", 1]', ["Ada", 1]),
        ("note", "12", "12"),
        ("note", "null", None),
        ("code", "7", "7"),
        ("floor", "1", "1"),
        ("floor", "2", 2),
    ],
)
def test_unquoted_values_are_typed_by_the_schema(key, text, value):
    reply = f"<function=book><parameter={key}>{text}</parameter></function>"
    [(_, arguments)] = parse_every_way(reply, style=CODER, functions=FUNCTIONS)[2]
    assert arguments == {key: value}
    assert type(arguments[key]) is type(value)


def test_nested_false_starts_are_read_once(monkeypatch):
    attempts = []
    read_calls = QwenCoderStyle.read_calls
    monkeypatch.setattr(
        QwenCoderStyle, "read_calls", lambda *args: attempts.append(1) or read_calls(*args)
    )
    reply = "<function=f><parameter=a>" * 500
    assert parse([reply], ReplyFormat(style=CODER, functions=FUNCTIONS)) == ("", reply, [])
    assert len(attempts) <= 2


def test_an_answer_in_a_schema_may_quote_a_call():
    reply = '{"text": "<function=g></function>"}'
    found = parse_every_way(reply, style=CODER, functions=FUNCTIONS, is_constrained=True)
    assert found == ("", reply, [])


@pytest.mark.parametrize("style", [HERMES, LLAMA, MISTRAL, CODER])
def test_random_replies_parse_alike_and_lose_nothing(style):
    fragments = [
        *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", CALL),
        *(
            "[TOOL_CALLS]g{}",
            "<function=g>",
            "</function>",
            "<parameter=a>",
            "</parameter>",
            '{"name": "g"}',
            "{}",
        ),
        *'<[]{}"\\;g é\n\n',
    ]
    rng = random.Random(1)
    calls_found = 0
    for _ in range(600):
        reply = "".join(rng.choices(fragments, k=rng.randrange(9)))
        fields = {"style": style, "functions": FUNCTIONS, "thinking": rng.choice(list(Thinking))}
        calls = parse_every_way(reply, 2, **fields)[2]
        _, content, same_calls = parse_every_way(reply, 2, **fields, separate_reasoning=False)
        assert same_calls == calls
        assert calls or content == reply
        calls_found += len(calls)
    assert calls_found > 5
