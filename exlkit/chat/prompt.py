"""Turns a chat into the text of a prompt, making up for what its template cannot do."""

import dataclasses
import logging
import secrets
from collections.abc import Mapping
from typing import Any

from exlkit.chat.calls import Tools
from exlkit.chat.messages import Content, Json, join_content, text_of
from exlkit.chat.probing import ProbedTemplate
from exlkit.chat.reasoning import Thinking, ThinkingTags
from exlkit.util.errors import RequestError, short_repr

_USUAL_ROLES = ("system", "user", "assistant", "tool")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, slots=True)
class PromptWriter:
    """Renders messages with one request's template, tools and variables."""

    template: ProbedTemplate
    origin: str  # where the template came from, for messages
    tools: Tools | None
    variables: Mapping[str, Any] | None
    thinking_tags: ThinkingTags

    def new_turn(self, messages: list[Json]) -> tuple[str, Thinking]:
        """Return a prompt that opens the assistant's next turn, and the state of its thinking."""
        text = self._render(messages, add_generation_prompt=True)
        ending = text.rstrip()
        if ending.endswith(self.thinking_tags.opening):
            return text, Thinking.OPENED
        if ending.endswith(self.thinking_tags.closing):
            return text, Thinking.OVER
        return text, Thinking.OPTIONAL

    def continued_turn(self, messages: list[Json]) -> tuple[str, Thinking]:
        """Return a prompt that ends inside the last message, and the state of its thinking."""
        *earlier, last = messages
        if last["role"] != "assistant" or not earlier:
            raise RequestError(
                "continue_final_message needs a chat that ends with the assistant's answer to an "
                f"earlier message, and the last one's role is {last['role']!r}."
            )
        content = text_of(last["content"])
        thought = self._unfinished_thought(last)
        if thought is not None:
            text, thinking = self.new_turn(earlier)
            if thinking is not Thinking.OPENED:
                text += self.thinking_tags.opening + "\n"
            return text + thought, Thinking.RESUMED if thought else Thinking.OPENED
        if not content:
            return self.new_turn(earlier)

        if self.template.can_end_with_reply:
            # Cutting at a mark also keeps the last spaces, which many templates would trim.
            mark = secrets.token_hex(16)
            marked = last | {"content": join_content(last["content"], mark)}
            text, found, _ = self._render([*earlier, marked], False).rpartition(mark)
            if found:
                return text, Thinking.OVER
        return self.new_turn(earlier)[0] + content, Thinking.OVER

    def _unfinished_thought(self, message: Json) -> str | None:
        """Return what a message has thought so far, if it ends before its answer has begun."""
        content = text_of(message["content"]).lstrip()
        tags = self.thinking_tags
        if content.startswith(tags.opening) and tags.closing not in content:
            return content.removeprefix(tags.opening).lstrip("\n")
        if not content and message.get("reasoning_content"):
            return str(message["reasoning_content"])
        return None

    def _render(self, messages: list[Json], add_generation_prompt: bool) -> str:
        if not self.template.takes_system:
            messages = self._without_system_role(messages)
        elif messages[-1]["role"] != "user" and self.template.puts_system_in_last_turn:
            messages = _with_system_in_last_question(messages)
        text = self._apply_template(messages, add_generation_prompt)
        self._check_other_roles(messages, add_generation_prompt, text)
        return text

    def _check_other_roles(
        self, messages: list[Json], add_generation_prompt: bool, text: str
    ) -> None:
        """Raise if `text` leaves out the messages with unusual roles, and warn of a misspelt one.

        Many templates skip a role that they do not know. Others write any role, as some users want.
        """
        roles = [message["role"] for message in messages if _has_other_role(message)]
        if not roles:
            return
        changed = [
            message | {"content": join_content(message["content"], "?")}
            if _has_other_role(message)
            else message
            for message in messages
        ]
        if self._apply_template(changed, add_generation_prompt) == text:
            raise RequestError(
                f"The template in {self.origin} leaves out messages with the role "
                f"{short_repr(roles[0])}. Use one of: {', '.join(_USUAL_ROLES)}."
            )
        for role in roles:
            if (usual := role.strip().lower()) in _USUAL_ROLES:
                _log.warning("The role %s is not read as %r.", short_repr(role), usual)
                return

    def _apply_template(self, messages: list[Json], add_generation_prompt: bool) -> str:
        return self.template.render(
            [self._acceptable(message) for message in messages],
            self.tools,
            add_generation_prompt=add_generation_prompt,
            variables=self.variables,
        )

    def _acceptable(self, message: Json) -> Json:
        """Mend a reply that a model can write, but that its own template would refuse."""
        if message["role"] != "assistant":
            return message
        if "tool_calls" in message:
            if self.template.writes_calls and not self.template.takes_text_with_calls:
                return message | {"content": ""}
        elif not message["content"] and not self.template.takes_empty_reply:
            return message | {"content": " "}
        return message

    def _without_system_role(self, messages: list[Json]) -> list[Json]:
        """Put the text of each system message at the start of the user's message after it."""
        folded = []
        system_texts: list[Content] = []
        for message in messages:
            if message["role"] == "system":
                system_texts += [message["content"], "\n\n"]
            elif not system_texts:
                folded.append(message)
            elif message["role"] == "user":
                content = join_content(*system_texts, message["content"])
                folded.append(message | {"content": content})
                system_texts = []
            else:
                break
        if system_texts:
            raise RequestError(
                f"The template in {self.origin} has no system role. "
                "Follow the system message with a user message, which it will be put into."
            )
        if len(folded) < len(messages):
            _log.warning(
                "The chat template has no system role, so that text opens the user's turn."
            )
        return folded


def _has_other_role(message: Json) -> bool:
    """Return whether a message has both an unusual role and some content that could be lost."""
    return message["role"] not in _USUAL_ROLES and bool(message["content"])


def _with_system_in_last_question(messages: list[Json]) -> list[Json]:
    """Move a system message's text to the start of the user's last message."""
    first, *rest = messages
    questions = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if first["role"] != "system" or not questions:
        return messages
    last = rest[questions[-1]]
    rest[questions[-1]] = last | {
        "content": join_content(first["content"], "\n\n", last["content"])
    }
    return rest
