"""The style of Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from exlkit.chat.calls import Functions
from exlkit.chat.lark import LarkWriter
from exlkit.chat.reader import Reading, ReplyReader
from exlkit.chat.styles.base import (
    ParsedCall,
    ToolStyle,
    call_from_json,
    json_call_grammar,
    repeated,
)

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"


class HermesStyle(ToolStyle):
    openers = (CALL_OPEN,)
    tags = (CALL_OPEN, CALL_CLOSE)

    def recognizes(self, template_source: str) -> bool:
        # GLM-4.5 has the same tags, with something else between them.
        return CALL_OPEN in template_source and "<arg_key>" not in template_source

    def read_calls(self, reader: ReplyReader, functions: Functions) -> Reading[list[ParsedCall]]:
        yield from reader.expect(CALL_OPEN)
        yield from reader.take_space()
        call = call_from_json((yield from reader.take_json()), functions)
        yield from reader.take_space()
        yield from reader.expect_or_end(CALL_CLOSE)
        return [call]

    def grammar(self, lark: LarkWriter, functions: Functions, several: bool) -> str:
        body = json_call_grammar(lark, functions)
        call = lark.rule(rf'{lark.tag(CALL_OPEN)} "\n" {body} "\n" {lark.tag(CALL_CLOSE)}')
        return repeated(call, r'"\n"', several)
