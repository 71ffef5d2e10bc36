"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from exlkit.chat.calls import ToolCall

FinishReason = Literal["eos", "stop", "length", "context", "cancelled"]


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenLogprob:
    """The natural logarithm of one token's probability.

    `top` maps the likeliest token ids at this position to theirs, the likeliest first.
    """

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk:
    """New tokens of a reply, and the text that they release.

    `text` is empty while it is held back, as part of a character or a possible stop string. In
    a chat, `reasoning`, `content` and `tool_calls` are the new parts of the reply. They may come a
    few chunks after their `text`, and a call comes once, when it is complete.
    """

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None  # one for each token, if they were asked for
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Metrics:
    """The counts and times of one request. `str` gives them as one line.

    The engine measures them, so a slow reader changes nothing. A time or a rate is None if the
    request never came far enough to have it.
    """

    prompt_tokens: int  # cached ones included
    cached_tokens: int
    generated_tokens: int
    queue_seconds: float | None
    first_token_seconds: float | None  # from submission
    prompt_seconds: float  # in forward passes that computed some of the prompt
    decode_seconds: float  # from the first token to the last
    prompt_tokens_per_second: float | None  # of the tokens computed
    decode_tokens_per_second: float | None
    image_seconds: float = 0.0  # opening and encoding them, which comes before submission
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def __str__(self) -> str:
        cached = f" ({self.cached_tokens} cached)" if self.cached_tokens else ""
        parts = [
            f"prompt {_count(self.prompt_tokens)}{cached}{_rate(self.prompt_tokens_per_second)}",
            f"reply {_count(self.generated_tokens)}{_rate(self.decode_tokens_per_second)}",
        ]
        if self.image_seconds:
            parts.insert(0, f"images {self.image_seconds:.2f} s")
        if self.drafted_tokens:
            parts.append(f"{self.accepted_tokens} of {self.drafted_tokens} drafted tokens accepted")
        if self.first_token_seconds is not None:
            parts.append(f"first token {self.first_token_seconds:.2f} s")
        return " | ".join(parts)


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """A whole reply.

    `text` is all that the model wrote. A chat's reply is also split into `reasoning`, `content`
    and `tool_calls`, and a raw prompt's `content` is its `text`.

    `token_ids` has every token that was sampled, the one that ended the reply included.
    `finish_reason` is "eos", "stop" (a stop condition), "length" (`max_tokens`), "context" (which
    is full) or "cancelled".
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    metrics: Metrics
    logprobs: list[TokenLogprob] | None = None
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message to append to the chat, in OpenAI's form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message


def _count(tokens: int) -> str:
    return "1 token" if tokens == 1 else f"{tokens} tokens"


def _rate(tokens_per_second: float | None) -> str:
    return "" if tokens_per_second is None else f", {tokens_per_second:.1f} tokens/s"
