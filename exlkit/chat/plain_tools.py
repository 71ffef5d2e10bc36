"""Writes tools, calls and results into the text of messages, for a template that cannot.

They are written in the Hermes style, which most chat models follow when they are shown it.
"""

import json
from collections.abc import Sequence

from exlkit.chat.calls import Functions
from exlkit.chat.messages import Content, Json, join_content
from exlkit.chat.styles.hermes import CALL_CLOSE, CALL_OPEN

_HOW_TO_CALL = f"""To call one, reply with:
{CALL_OPEN}
{{"name": "its name", "arguments": {{its arguments}}}}
{CALL_CLOSE}"""


def as_plain_chat(messages: Sequence[Json], functions: Functions) -> list[Json]:
    """Return a chat with no tool role and no `tool_calls`, which lists the functions itself."""
    chat = _with_results_from_user(with_calls_as_text(messages))
    return _with_tools_listed(chat, functions) if functions else chat


def _with_tools_listed(messages: Sequence[Json], functions: Functions) -> list[Json]:
    """Return the chat with the functions described in its system message."""
    listed = [_as_json(function) for function in functions.values()]
    instructions = "\n".join(["You can call these functions:", *listed, "", _HOW_TO_CALL])
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instructions}, *messages]
    return [first | {"content": join_content(first["content"], "\n\n", instructions)}, *rest]


def with_calls_as_text(messages: Sequence[Json]) -> list[Json]:
    """Return the chat with each call written at the end of its message's content."""
    written = []
    for message in messages:
        contents = [message["content"]] if message["content"] else []
        for call in message.get("tool_calls", ()):
            if contents:
                contents.append("\n")
            contents.append(f"{CALL_OPEN}\n{_as_json(call['function'])}\n{CALL_CLOSE}")
        fields = {key: value for key, value in message.items() if key != "tool_calls"}
        written.append(fields | {"content": join_content(*contents)})
    return written


def _with_results_from_user(messages: Sequence[Json]) -> list[Json]:
    """Return the chat with the tools' results in turns of the user.

    Many templates insist that the roles alternate. So a run of results becomes one turn, together
    with a message from the user that follows it.
    """
    turns: list[tuple[Json, list[Content]]] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        contents = [message["content"]]
        if is_result:
            message = message | {"role": "user"}
            contents = ["<tool_response>\n", *contents, "\n</tool_response>"]
        if follows_result and message["role"] == "user":
            turns[-1][1].extend(["\n", *contents])
        else:
            turns.append((message, contents))
        follows_result = is_result
    return [turn | {"content": join_content(*contents)} for turn, contents in turns]


def _as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
