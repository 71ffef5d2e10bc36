"""Whatever a body holds, it gets a sound reply or a 400, and leaves the server as it was."""

import copy
import random
from collections import Counter

from servers import ask, ask_stream, await_health

from exlkit.server.fields import ALIASES
from exlkit.server.requests import ALL_CHAT_FIELDS, ALL_COMPLETION_FIELDS

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "2"},
]
SAMPLING = {"seed": 1, "stop": ["zz", 5], "logit_bias": {"7": 1}, "n": 2, "top_k": 9}
FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [1, "a"]}}}
NAMED = {"type": "function", "function": {"name": "f"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
OLDER_MESSAGES = [
    {"role": "assistant", "function_call": CALL["function"]},
    {"role": "function", "name": "f", "content": "2"},
]
BODIES = [
    ("/v1/completions", {"prompt": ["a", [5, 6]], "echo": True} | SAMPLING),
    ("/v1/completions", {"prompt": "a", "logprobs": 2, "stream_options": {"include_usage": True}}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": [TOOL], "tool_choice": NAMED}),
    ("/v1/chat/completions", {"messages": MESSAGES[:2], "response_format": FORMAT} | SAMPLING),
    ("/v1/chat/completions", {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": [TOOL], "tool_choice": ALLOWED}),
    ("/v1/chat/completions", {"messages": OLDER_MESSAGES, "functions": [TOOL["function"]]}),
    ("/v1/completions", {"prompt": "ab", "echo": True, "logprobs": 1, "logit_bias": [[7, False]]}),
    ("/tokenize", {"messages": MESSAGES, "chat_template_kwargs": {"a": [1]}}),
    ("/tokenize", {"prompt": "a", "add_special_tokens": False, "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 6]}),
]
KEYS = [*sorted({*ALL_CHAT_FIELDS, *ALL_COMPLETION_FIELDS, *ALIASES})]
KEYS += ["type", "role", "name", "content", "function", "image_url"]
KEYS += ["strict", "reasoning_content", "", "\ud800"]
VALUES = [None, True, False, 0, 1, -1, 2, 511, 512, 2**63, 10**400, 0.5, 1e-320, 1e300]
VALUES += [float("nan"), float("inf"), "", "a", "\0", "\ud800", "none", "<|im_end|>", "{", "[1]"]
VALUES += [[], {}, [[]], [{}], [None], [-1], ["", "\ud800"], [[1, 2]], {"1": None}, {"a": {}}, TOOL]


def mutate(rng, body):
    """Change, remove or add one value somewhere inside."""
    holder = body
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.8):
            break
        holder = holder[key]
    roll = rng.random()
    if roll < 0.15:
        del holder[key]
    elif roll < 0.35 and isinstance(holder, dict):
        holder[rng.choice(KEYS)] = copy.deepcopy(rng.choice(VALUES))
    elif roll < 0.55:
        body[rng.choice(KEYS)] = copy.deepcopy(rng.choice(VALUES))
    else:
        holder[key] = copy.deepcopy(rng.choice(VALUES))


def outcome(server, seed):
    rng = random.Random(seed)
    path, body = copy.deepcopy(rng.choice(BODIES))
    mutate(rng, body)
    if path.startswith("/v1"):
        body["max_tokens"] = 2
        body.pop("max_completion_tokens", None)
    status, whole = ask(server, path, body)
    assert status in (200, 400), (seed, body, whole)
    if status == 400:
        assert 0 < len(whole["error"]["message"]) < 2000, (seed, body)
    elif "choices" in whole and body.get("seed") == 1:
        _, events = ask_stream(server, path, body)
        for choice in whole["choices"]:
            streamed = [
                entry.get("text") or entry.get("delta", {}).get("content") or ""
                for event in events
                for entry in event["choices"]
                if entry["index"] == choice["index"]
            ]
            wanted = choice["text"] if "text" in choice else choice["message"]["content"]
            assert "".join(streamed) == (wanted or ""), (seed, body)
    return status


def test_random_bodies(server):
    statuses = Counter(outcome(server, seed) for seed in range(300))
    assert min(statuses[200], statuses[400]) > 40
    health = await_health(server, status="ok", running=0, waiting=0, open_sequences=0)
    assert health["free_pages"] == health["pages"]
