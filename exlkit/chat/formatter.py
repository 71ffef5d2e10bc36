"""Encodes a chat with a model's template, and says what shape the reply will have."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from exlkit.chat.calls import Functions, Tools, forced_functions, functions_of
from exlkit.chat.masking import ControlMask
from exlkit.chat.messages import Json, Message, check_depth, for_template, normalize_messages
from exlkit.chat.options import ChatOptions
from exlkit.chat.plain_tools import as_plain_chat, with_calls_as_text
from exlkit.chat.probing import ProbedTemplate
from exlkit.chat.prompt import PromptWriter
from exlkit.chat.reasoning import THINK, Thinking, find_tags
from exlkit.chat.reply_format import ReplyFormat
from exlkit.chat.styles.hermes import HermesStyle
from exlkit.chat.template_files import find_template, read_override
from exlkit.text.literal import LiteralEncoder
from exlkit.text.table import TokenTable
from exlkit.util.errors import ExlkitError, RequestError

_log = logging.getLogger(__name__)

_HOW_TO_OVERRIDE = (
    "Give one with chat_template (--chat-template FILE), or use a raw prompt (--raw)."
)


class EncodedChat(NamedTuple):
    token_ids: list[int]
    reply_format: ReplyFormat


class _ToolSetup(NamedTuple):
    template: ProbedTemplate
    chat: list[Json]
    tools: Tools | None  # for the template to list
    functions: Functions  # that the reply may call


class ChatFormatter:
    """One model's chat templates. `override` is the `chat_template` setting.

    A broken template in the model's files does not stop it from loading. `problem` then says what
    is wrong, and is raised for each chat.
    """

    def __init__(self, folder: Path, table: TokenTable, override: str | Path | None) -> None:
        self._table = table
        if override is None:
            found = find_template(folder, table.config)
            self._found_for_tools = find_template(folder, table.config, "tool_use")
        else:
            found = read_override(override)
            self._found_for_tools = None
        self.source = found.origin if found else None
        self.text = found.text if found else None
        self.problem: str | None = None
        self._template: ProbedTemplate | None = None
        if found:
            try:
                self._template = ProbedTemplate(found.text, table)
            except ExlkitError as error:
                if override is not None:
                    raise ExlkitError(f"{found.origin}: {error}") from None
                self.problem = f"{found.origin}: {error}. {_HOW_TO_OVERRIDE}"

    @property
    def end_of_turn(self) -> int | None:
        """The token that ends a reply in the template, which config files often leave out."""
        return self._template.end_of_turn if self._template else None

    def encode(
        self, messages: Sequence[Message], options: ChatOptions, expand: Callable[[str], str] = str
    ) -> EncodedChat:
        """Return a chat's prompt and the format of its reply, or raise RequestError.

        Only the template can produce control tokens: spelt in a message, they stay text. `expand`
        turns the template's image placeholders into what the model expects.
        """
        chat = [for_template(message, i) for i, message in enumerate(normalize_messages(messages))]
        check_depth([chat, options.tools, options.chat_template_kwargs])
        if options.continue_final_message and "tool_calls" in chat[-1]:
            raise RequestError("continue_final_message cannot continue a message with tool calls.")
        template, chat, tools, functions = self._set_up_tools(chat, options)
        forced = forced_functions(functions, options.tool_choice)

        tags = find_tags(template.source, self._table.added)
        mask = ControlMask(self._table, self._literal_encoder)
        variables = mask.hide(options.chat_template_kwargs)
        writer = PromptWriter(
            template, str(self.source), mask.hide(tools), variables, tags or THINK
        )
        write = writer.continued_turn if options.continue_final_message else writer.new_turn
        text, thinking = write(mask.hide(chat))

        has_grammar = options.is_constrained or bool(forced)
        if has_grammar and not _may_think_first(thinking, tags is not None, options):
            thinking = Thinking.OVER
        names_a_tool = bool(forced) and options.tool_choice != "required"
        reply_format = ReplyFormat(
            thinking=thinking,
            thinking_tags=tags or THINK,
            separate_reasoning=options.separate_reasoning,
            style=template.tool_style or HermesStyle(),
            functions=forced or functions,
            must_call=bool(forced),
            parallel_calls=options.parallel_tool_calls and not names_a_tool,
            is_constrained=options.is_constrained,
        )
        return EncodedChat(mask.encode(expand(text)), reply_format)

    def _set_up_tools(self, chat: list[Json], options: ChatOptions) -> _ToolSetup:
        """Choose the template, and put the tools, calls and results into a form that it takes."""
        offered = None if options.tool_choice == "none" else options.tools
        has_calls = any("tool_calls" in message or message["role"] == "tool" for message in chat)
        if not offered and not has_calls:
            return _ToolSetup(self._default_template(), chat, None, {})

        template = self._tool_template if offered else self._default_template()
        # Without `tool_choice`, a template may write tools, calls and results in any way of its
        # own, so long as it leaves none of them out.
        template_decides = options.tool_choice is None and (template.lists_tools or not offered)
        functions = functions_of(offered or [], skips_others=template_decides)
        if template.tool_style and template.writes_calls:
            chat = template.tool_style.adapt_history(chat)
        elif template.tool_style:
            chat = with_calls_as_text(chat)
        elif not (template_decides and template.writes_tool_turns_of(chat)):
            plain_chat = as_plain_chat(chat, functions)
            return _ToolSetup(self._default_template(), plain_chat, None, functions)
        elif offered:
            _log.warning(
                "The chat template asks for tool calls in a form that exlkit cannot read, so they "
                'will stay in the text. With tool_choice="auto", exlkit lists the tools itself.'
            )
        return _ToolSetup(template, chat, offered or None, functions)

    def _default_template(self) -> ProbedTemplate:
        if self._template is None:
            raise RequestError(
                self.problem or f"This model has no chat template. {_HOW_TO_OVERRIDE}"
            )
        return self._template

    @cached_property
    def _tool_template(self) -> ProbedTemplate:
        """The template named `tool_use` if the model has a sound one, and otherwise its default."""
        if found := self._found_for_tools:
            try:
                return ProbedTemplate(found.text, self._table)
            except ExlkitError as error:
                _log.warning("%s: %s. The default template is used.", found.origin, error)
        return self._default_template()

    @cached_property
    def _literal_encoder(self) -> LiteralEncoder:
        return LiteralEncoder(self._table, self._default_template().control_tokens)


def _may_think_first(thinking: Thinking, is_thinking_model: bool, options: ChatOptions) -> bool:
    """Return whether a reply under a grammar may think before the grammar binds it."""
    if not options.separate_reasoning:  # or the content would not follow the grammar
        return False
    if thinking is not Thinking.OPTIONAL:
        return True
    variables = options.chat_template_kwargs or {}
    return is_thinking_model and variables.get("enable_thinking") is not False
