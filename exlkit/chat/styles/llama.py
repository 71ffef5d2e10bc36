"""The style of Llama 3: the reply is nothing but `{"name": ..., "parameters": {...}}`."""

from collections import defaultdict, deque

from exlkit.chat.calls import Functions
from exlkit.chat.lark import LarkWriter
from exlkit.chat.messages import Json
from exlkit.chat.reader import SPACE, MismatchError, Reading, ReplyReader
from exlkit.chat.styles.base import ParsedCall, ToolStyle, call_from_json, json_call_grammar

_FIRST_KEYS = ('"name"', '"type"', '"id"', '"parameters"', '"arguments"')


class LlamaStyle(ToolStyle):
    separators = SPACE + ";"

    def recognizes(self, template_source: str) -> bool:
        return "ipython" in template_source

    def read_calls(self, reader: ReplyReader, functions: Functions) -> Reading[list[ParsedCall]]:
        yield from reader.accept("<|python_tag|>")
        # The first key tells most answers in JSON from a call, so that they stream at once.
        start = reader.position
        yield from reader.expect("{")
        yield from reader.take_space()
        for key in _FIRST_KEYS:
            if (yield from reader.accept(key)):
                reader.position = start
                return [call_from_json((yield from reader.take_json()), functions)]
        raise MismatchError

    def grammar(self, lark: LarkWriter, functions: Functions, several: bool) -> str:
        # These models were trained to make one call a turn, so no second one is offered.
        return json_call_grammar(lark, functions, "parameters")

    def adapt_history(self, messages: list[Json]) -> list[Json]:
        """Give each call a turn of its own, followed by its result: the template takes no more."""
        adapted = []
        pending = deque(messages)
        while pending:
            message = pending.popleft()
            if len(message.get("tool_calls", ())) < 2:
                adapted.append(message)
                continue
            results = []
            while pending and pending[0]["role"] == "tool":
                results.append(pending.popleft())
            adapted += _one_call_a_turn(message, results)
        return adapted


def _one_call_a_turn(message: Json, results: list[Json]) -> list[Json]:
    """Pair calls with results by id. Where the ids do not match, they pair in order."""
    calls = message["tool_calls"]
    call_ids = {str(call.get("id")) for call in calls}
    by_id: defaultdict[str, deque[Json]] = defaultdict(deque)
    unmatched: deque[Json] = deque()
    for result in results:
        call_id = str(result.get("tool_call_id"))
        queue = by_id[call_id] if call_id in call_ids else unmatched
        queue.append(result)

    turns: list[Json] = []
    for call in calls:
        turn = {"role": message["role"], "content": ""} if turns else message
        turns.append(turn | {"tool_calls": [call]})
        if queue := by_id[str(call.get("id"))] or unmatched:
            turns.append(queue.popleft())
    surplus = [result for queue in (*by_id.values(), unmatched) for result in queue]
    return turns + surplus
