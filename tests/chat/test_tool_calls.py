import json
import random
from itertools import pairwise

import pytest
from helpers import GPTQ, ROOT

from exlkit.chat.formatter import ChatFormatter
from exlkit.chat.tools import CallParser, Style
from exlkit.server.requests import parse_chat
from exlkit.text.table import TokenTable

FUNCTIONS = [{"name": "f"}, {"name": "g"}]
PUBLISHED = ROOT.parent / "shared/cases/templates"
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>"}}\n</tool_call>'
F, G = ("f", {"a": "</tool_call>"}), ("g", {})


@pytest.mark.parametrize(
    ("is_tagged", "reply", "text", "calls"),
    [
        (True, "a < b <tool \n", None, []),
        (True, f"Let me see.\n{CALL}\n{CALL}\n", "Let me see.", [F, F]),
        (True, f"{CALL} Done", "Done", [F]),
        (True, '<tool_call>{"name": "g"}', "", [G]),
        (True, '<tool_call>{"name": "unknown"}</tool_call>', None, []),
        (True, 'x <tool_call>{"name": "f", "argu', None, []),
        (True, "<tool_call>12 monkeys</tool_call>", None, []),
        (False, ' {"name": "g", "parameters": {}}', "", [G]),
        (False, '{"name": "g", "parameters": {}}; {"name": "g"}', "", [G, G]),
        (False, 'Try {"name": "g", "parameters": {}} ', None, []),
        (False, '{"name": "Ada"} is JSON', None, []),
    ],
)
def test_any_cutting_of_a_reply_parses_alike(is_tagged, reply, text, calls):
    rng = random.Random(0)
    for _ in range(30):
        parser = CallParser(FUNCTIONS, Style(is_tagged, True))
        cuts = [0, *sorted(rng.sample(range(len(reply)), rng.randrange(len(reply)))), len(reply)]
        parts = [p for a, b in pairwise(cuts) for p in parser.push(reply[a:b], False)]
        parts += parser.push("", True)
        assert "".join(p for p in parts if isinstance(p, str)) == (reply if text is None else text)
        found = [p["function"] for p in parts if isinstance(p, dict)]
        assert [(one["name"], json.loads(one["arguments"])) for one in found] == calls


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published templates are not here")
@pytest.mark.parametrize(
    ("name", "style"),
    [
        ("qwen2.5-instruct", Style(True, True)),
        ("qwen3", Style(True, True)),
        ("llama-3.1-instruct", Style(False, True)),
        ("llama-3.2-instruct", Style(False, True)),
        ("mistral-nemo-instruct", Style(True, False)),
        ("gemma-2-it", Style(True, False)),
    ],
)
def test_a_round_of_tool_use_reaches_the_prompt_of_published_templates(name, style):
    table = TokenTable(GPTQ)
    table.named["bos_token"] = "<s>"
    chat = ChatFormatter(GPTQ, table, PUBLISHED / f"{name}.jinja")
    assert Style.of(chat) == style
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"city": "Oslo"}'},
    }
    messages = [
        {"role": "user", "content": "Hi", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "minus four", "tool_call_id": "c1"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": "Finds weather"}}]
    order = parse_chat({"messages": messages, "tools": tools}, style)
    ids = chat.encode(order.prompts[0], order.options.get("tools"))
    text = b"".join(map(table.token_bytes, ids)).decode()
    assert all(part in text for part in ("Finds weather", '{"city": "Oslo"}', "minus four"))
