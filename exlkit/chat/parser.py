"""Splits a reply into its reasoning, its content and its tool calls, as it is written."""

import json
import re
from dataclasses import dataclass, field

from exlkit.chat.calls import ToolCall
from exlkit.chat.reader import SPACE, MismatchError, Reading, ReplyReader
from exlkit.chat.reasoning import Thinking
from exlkit.chat.reply_format import ReplyFormat
from exlkit.chat.styles.base import ParsedCall

_NEWLINES = re.compile(r"\n*")

# Cohere's models may open an answer with this token, which their tokenizer does not mark special.
_ANSWER_TAG = "<|START_RESPONSE|>"


@dataclass(slots=True)
class ReplyParts:
    """The parts of a reply, or of one piece of it."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Parses one reply. The result does not depend on how its text is cut into pieces.

    Text is held back only while it may still become a tag or a call. What looks like a call and
    turns out not to be one is content. The tags, the newlines around the thinking and the space
    around a call are in no part.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.is_finished = False  # set at the first call, where only one is allowed
        self._format = reply_format
        self._reader = ReplyReader()
        self._parts = ReplyParts()
        self._has_content = False
        self._steps = self._read_reply()

    def push(self, text: str, is_last: bool = False) -> ReplyParts:
        """Take the reply's next text, and return the parts that it releases."""
        self._reader.feed(text, is_last)
        next(self._steps, None)
        parts = self._parts
        self._parts = ReplyParts()
        return parts

    def _read_reply(self) -> Reading[None]:
        if self._format.thinking is not Thinking.OVER:
            yield from self._read_thinking()
        if not self._format.is_constrained:
            yield from self._reader.accept(_ANSWER_TAG)
        if self._format.functions:
            yield from self._read_text_and_calls()
        else:
            yield from self._reader.stream_until((), self._add_content)

    def _read_thinking(self) -> Reading[None]:
        reader = self._reader
        tags = self._format.thinking_tags
        if self._format.thinking is not Thinking.RESUMED:
            start = reader.position
            space = yield from reader.take_space()
            if (yield from reader.accept(tags.opening)):
                self._add_framing(space + tags.opening)
            else:
                reader.position = start
                if self._format.thinking is Thinking.OPTIONAL:
                    return
            self._add_framing((yield from reader.take_run(_NEWLINES)))

        newlines = yield from reader.stream_until(
            [tags.closing], self._add_reasoning, withhold="\n"
        )
        if (yield from reader.accept(tags.closing)):
            self._add_framing(newlines + tags.closing)
            self._add_framing((yield from reader.take_run(_NEWLINES)))
        else:
            self._add_reasoning(newlines)

    def _read_text_and_calls(self) -> Reading[None]:
        reader = self._reader
        style = self._format.style
        separators = re.compile(f"[{style.separators}]*")
        space = yield from reader.take_space()  # becomes content only if text follows it
        ends_with_call = False
        while (yield from reader.peek()):
            start = reader.position
            calls = yield from self._try_calls()
            ends_with_call = bool(calls)
            if calls:
                self._add_calls(calls)
                if self.is_finished:
                    return
                gap = yield from reader.take_run(separators)
                space = (space or gap) if self._has_content else ""
                continue
            # What the attempt has read is text, so nothing is read many times. Only its very end,
            # where it failed, may be the start of a real call.
            end = max(start + 1, reader.position - max(map(len, style.openers), default=0))
            self._add_content(space + reader.take_again(start, end))
            if self._format.is_constrained or not style.openers:  # no call can follow text
                yield from reader.stream_until((), self._add_content)
                return
            space = yield from reader.stream_until(style.openers, self._add_content, withhold=SPACE)
        if not ends_with_call:
            self._add_content(space)

    def _try_calls(self) -> Reading[list[ParsedCall]]:
        """Read and return the calls that start here, or return none if the text is no call."""
        try:
            return (yield from self._format.style.read_calls(self._reader, self._format.functions))
        except MismatchError:
            return []

    def _add_calls(self, calls: list[ParsedCall]) -> None:
        if not self._format.parallel_calls:
            calls = calls[:1]
            self.is_finished = True
        for call in calls:
            call_id = self._format.style.new_call_id()
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            self._parts.tool_calls.append(ToolCall(id=call_id, name=call.name, arguments=arguments))

    def _add_content(self, text: str) -> None:
        self._parts.content += text
        self._has_content = True

    def _add_reasoning(self, text: str) -> None:
        if self._format.separate_reasoning:
            self._parts.reasoning += text
        else:
            self._add_content(text)

    def _add_framing(self, text: str) -> None:
        """Keep the tags and newlines around the thinking only where it stays in the content."""
        if not self._format.separate_reasoning:
            self._add_content(text)
