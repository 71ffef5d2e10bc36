"""Follows one stream, and writes it as an entry of a response's `choices`."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from exlkit.generation.results import Result, TokenLogprob
from exlkit.generation.stream import Stream
from exlkit.server.body import Json
from exlkit.server.errors import shutting_down
from exlkit.server.logprobs import LogprobWriter
from exlkit.server.requests import CompletionRequest
from exlkit.text.tokenizer import Tokenizer

FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


@dataclass(frozen=True, slots=True)
class Echo:
    """A prompt to send back. A scored one has its first token, and logprobs for the others."""

    text: str
    first_token: int | None = None
    logprobs: list[TokenLogprob] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class Delta:
    """What a choice has gained since its last delta. Only the last has a finish reason."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    first_token: int | None = None  # of a scored prompt; it comes before `logprobs`
    finish_reason: str | None = None

    @classmethod
    def join(cls, deltas: Sequence["Delta"]) -> "Delta":
        """Return all the deltas of a choice as one."""
        return cls(
            content="".join(delta.content for delta in deltas),
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
            logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
            first_token=deltas[0].first_token,
            finish_reason=deltas[-1].finish_reason,
        )


class Choice:
    """One reply to one prompt. `echo` is sent before the reply."""

    def __init__(
        self,
        index: int,
        stream: Stream,
        request: CompletionRequest,
        tokenizer: Tokenizer,
        echo: Echo | None,
        healed_tokens: Sequence[int],
    ) -> None:
        self.index = index
        self.stream = stream
        self._request = request
        self._echo = echo
        shows_special_tokens = bool(request.options.get("decode_special_tokens"))
        self._logprob_writer = LogprobWriter(tokenizer, shows_special_tokens, healed_tokens)
        if echo is not None and echo.first_token is not None:
            tokens = [echo.first_token, *(logprob.token_id for logprob in echo.logprobs)]
            self._logprob_writer.align(tokens, echo.text)
        self._calls_sent = 0
        self._has_sent_role = False

    @property
    def result(self) -> Result:
        return self.stream.result

    async def deltas(self) -> AsyncIterator[Delta]:
        """Yield the choice as it is generated, and raise the error that ends it, if one does."""
        if self._request.is_chat and self._request.n > 1:
            # openai's stream helper needs the choices to begin in order, and with their roles
            # alone: it would count the logprobs of a later choice's first delta twice.
            yield Delta()
        echo = self._echo
        if echo is not None and (echo.text or echo.first_token is not None):
            yield Delta(content=echo.text, logprobs=echo.logprobs, first_token=echo.first_token)
        async for chunk in self.stream:
            delta = Delta(
                content=chunk.content,
                reasoning=chunk.reasoning,
                tool_calls=[call.as_dict() for call in chunk.tool_calls],
                logprobs=chunk.logprobs or [],
            )
            if delta.content or delta.reasoning or delta.tool_calls or delta.logprobs:
                yield delta
        yield Delta(finish_reason=self._finish_reason())

    def as_json(self, delta: Delta) -> Json:
        """Return the entry of `choices` for the next delta, or for all of them joined."""
        entry: Json = {"index": self.index, "finish_reason": delta.finish_reason, "logprobs": None}
        if not self._request.is_chat:
            entry["text"] = delta.content
        elif self._request.stream:
            entry["delta"] = self._message_delta(delta)
        else:
            entry["message"] = self._whole_message(delta)
        if delta.logprobs and self._request.is_chat:
            entry["logprobs"] = self._logprob_writer.for_chat(delta.logprobs)
        elif delta.logprobs or delta.first_token is not None:
            entry["logprobs"] = self._logprob_writer.for_completion(
                delta.logprobs, delta.first_token
            )
        return entry

    def _whole_message(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.content}
        if delta.tool_calls and not delta.content:
            message["content"] = None
        return message | self._reasoning_and_calls(delta)

    def _message_delta(self, delta: Delta) -> Json:
        message: Json = {}
        if not self._has_sent_role:
            message["role"] = "assistant"
            if not delta.tool_calls:
                message["content"] = ""
            self._has_sent_role = True
        if delta.content:
            message["content"] = delta.content
        return message | self._reasoning_and_calls(delta)

    def _reasoning_and_calls(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.reasoning:
            fields["reasoning_content"] = delta.reasoning
        if not delta.tool_calls:
            return fields
        if self._request.uses_functions:
            fields["function_call"] = delta.tool_calls[0]["function"]
        elif self._request.stream:
            numbered_calls = enumerate(delta.tool_calls, self._calls_sent)
            fields["tool_calls"] = [{"index": index, **call} for index, call in numbered_calls]
            self._calls_sent += len(delta.tool_calls)
        else:
            fields["tool_calls"] = delta.tool_calls
        return fields

    def _finish_reason(self) -> str:
        reason = FINISH_REASONS.get(self.result.finish_reason)
        if reason is None:  # nothing else cancels a stream that is still being read
            raise shutting_down()
        if reason == "stop" and self.result.tool_calls:
            return "function_call" if self._request.uses_functions else "tool_calls"
        return reason
