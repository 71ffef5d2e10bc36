"""A chat in progress: it sends messages to the model, and shows and keeps the replies."""

from dataclasses import dataclass, field
from typing import Any

from exlkit.chat.messages import join_content
from exlkit.cli import prompts
from exlkit.cli.chat.conversation import Conversation, Message
from exlkit.cli.chat.display import reply_display
from exlkit.cli.chat.transcript import text_of
from exlkit.cli.terminal import follow, note, print_logprobs
from exlkit.generation.results import Result
from exlkit.model import Model
from exlkit.util.errors import PromptTooLongError

# Old turns are dropped so that a reply has this much room, or a quarter of the context.
_REPLY_TOKENS = 1024


@dataclass(slots=True, kw_only=True)
class Session:
    model: Model
    options: dict[str, Any]
    conversation: Conversation
    plain: bool
    quiet: bool
    show_progress: bool
    # What will go with the next message: images as data URLs, and files as names with their text.
    images: list[str] = field(default_factory=list)
    files: list[tuple[str, str]] = field(default_factory=list)

    def send(self, text: str) -> None:
        """Add a user's message, with whatever is attached, and answer it."""
        message = prompts.user_message(prompts.with_files(text, self.files), self.images)
        try:
            self.answer([*self.conversation.turns, message])
        except PromptTooLongError:
            # They would make every later message too long as well.
            if self.images or self.files:
                note("What you attached was removed.")
            self.drop_attachments()
            raise
        self.drop_attachments()

    def drop_attachments(self) -> None:
        self.images = []
        self.files = []

    def answer(self, turns: list[Message]) -> None:
        """Make these turns and their reply the conversation. On an error it stays as it was."""
        result = self._generate(turns, self.options)
        self.conversation.turns = [*turns, result.message]
        self._report(result)

    def retry(self, turns: list[Message]) -> None:
        """Answer earlier turns again. A reply that is cancelled while empty replaces nothing."""
        result = self._generate(turns, self.options)
        if result.finish_reason == "cancelled" and not result.token_ids:
            note("Nothing new was written, so the conversation is as it was.")
        else:
            self.conversation.turns = [*turns, result.message]
        self._report(result)

    def continue_reply(self) -> None:
        """Let the model go on with its last reply, which must be the last turn."""
        *earlier, reply = self.conversation.turns
        options = self.options | {"continue_final_message": True}
        start = _without_last_blank_line(reply)
        result = self._generate([*earlier, start], options, text_of(start))
        longer = dict(reply)
        if result.content:
            longer["content"] = join_content(start["content"], result.content)
        if result.reasoning:
            longer["reasoning_content"] = (reply.get("reasoning_content") or "") + result.reasoning
        if result.tool_calls:
            longer["tool_calls"] = result.message["tool_calls"]
        self.conversation.turns = [*earlier, longer]
        if not result.text and result.finish_reason == "eos":
            note("The model has nothing to add.")
        self._report(result)

    def _generate(
        self, turns: list[Message], options: dict[str, Any], content_so_far: str = ""
    ) -> Result:
        messages = self.conversation.with_system(turns)
        fitting_messages = self._fitted(messages, options)
        stream = self.model.stream(fitting_messages, **options)
        dropped_count = len(messages) - len(fitting_messages)
        newly_dropped = dropped_count - self.conversation.dropped_count
        if newly_dropped > 0:
            note(f"The context is full, so the oldest {newly_dropped} messages were dropped.")
        with reply_display(options, self.plain, content_so_far) as show:
            result = follow(stream, show, self.show_progress)
        self.conversation.dropped_count = dropped_count
        return result

    def _fitted(self, messages: list[Message], options: dict[str, Any]) -> list[Message]:
        """Return the messages without the oldest turns that leave no room for a reply."""
        reply_tokens = min(options.get("max_tokens", _REPLY_TOKENS), self.model.info.context // 4)
        try:
            return self.model.fit(messages, reply_tokens=max(reply_tokens, 1), **options)
        except PromptTooLongError:
            # The last turn alone leaves less room than that, but a shorter reply may still fit.
            return self.model.fit(messages, reply_tokens=1, **options)

    def _report(self, result: Result) -> None:
        print_logprobs(result, self.model.tokenizer)
        if self.quiet:
            return
        if result.tool_calls:
            note("Type /result and the tool's output to answer each call.")
        summary = str(result.metrics)
        if result.finish_reason != "eos":
            summary += f" | {prompts.describe_ending(result.finish_reason)}"
        note(summary + "\n")


def _without_last_blank_line(reply: Message) -> Message:
    """Take a blank line off the end of a reply, so that the model writes it again.

    Whether two newlines are one token or two depends on the text after them, so encoding them
    would steer what the model writes next.
    """
    content = reply["content"]
    if isinstance(content, str) and content.endswith("\n\n") and content.strip():
        return reply | {"content": content.rstrip("\n")}
    return reply
