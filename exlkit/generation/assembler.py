"""Makes the chunks of a reply, and keeps what they add up to."""

from exlkit.chat.calls import ToolCall
from exlkit.chat.parser import ReplyParser, ReplyParts
from exlkit.chat.reply_format import ReplyFormat
from exlkit.generation.results import Chunk, TokenLogprob


class ReplyAssembler:
    """Splits a chat's reply into its parts. With no `reply_format`, all of the text is content.

    `hidden_tags` spells the special tokens that the text leaves out and the parser must see.
    """

    def __init__(
        self, reply_format: ReplyFormat | None = None, hidden_tags: dict[int, str] | None = None
    ) -> None:
        self._parser = None if reply_format is None else ReplyParser(reply_format)
        self._hidden_tags = hidden_tags or {}
        self._texts: list[str] = []
        self._contents: list[str] = []
        self._reasonings: list[str] = []
        self._tool_calls: list[ToolCall] = []

    @property
    def has_last_call(self) -> bool:
        """Whether the reply must end, because it has made the one call that it may."""
        return self._parser is not None and self._parser.is_finished

    @property
    def text(self) -> str:
        return "".join(self._texts)

    @property
    def parts(self) -> ReplyParts:
        return ReplyParts("".join(self._contents), "".join(self._reasonings), self._tool_calls)

    def chunk(
        self, text: str, token_ids: list[int], logprobs: list[TokenLogprob] | None, is_last: bool
    ) -> Chunk:
        """Return the chunk for some tokens and the text that they release."""
        self._texts.append(text)
        if self._parser is None:
            self._contents.append(text)
            return Chunk(text=text, token_ids=token_ids, logprobs=logprobs, content=text)
        tags = "".join(self._hidden_tags.get(token, "") for token in token_ids)
        parts = self._parser.push(text + tags, is_last)
        self._contents.append(parts.content)
        self._reasonings.append(parts.reasoning)
        self._tool_calls += parts.tool_calls
        return Chunk(
            text=text,
            token_ids=token_ids,
            logprobs=logprobs,
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
        )
