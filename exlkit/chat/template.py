"""Chat templates, rendered in the same Jinja dialect as transformers uses."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from exlkit.chat.messages import Message
from exlkit.chat.sandbox import BoundedEnvironment, set_deadline
from exlkit.util.errors import ExlkitError, RequestError, short_repr

MAX_TEMPLATE_CHARACTERS = 200_000

_BASE_SECONDS = 1
# For each message and tool. Some published templates take time quadratic in the messages.
_SECONDS_PER_ITEM = 0.01
_MAX_SECONDS = 10

_MONTHS = (
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
)  # fmt: skip
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class ChatTemplate:
    """A compiled chat template, which renders messages as the text of a prompt.

    `source` is Jinja text, and `special_tokens` gives variables such as `bos_token` their text.
    Raises ExlkitError if the source does not compile.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str] | None = None) -> None:
        if not isinstance(source, str):
            raise ExlkitError(f"A chat template should be Jinja text, but is {short_repr(source)}.")
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise ExlkitError(
                f"The chat template has {len(source):,} characters, and the limit is "
                f"{MAX_TEMPLATE_CHARACTERS:,}"
            )
        self._special_tokens = dict(special_tokens or {})
        environment = BoundedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        set_deadline(_MAX_SECONDS)
        try:
            self._template = environment.compile_bounded(source)
        except jinja2.TemplateSyntaxError as error:
            raise ExlkitError(
                f"The chat template does not compile: line {error.lineno}: {error.message}"
            ) from None
        except Exception as error:  # too deep for Jinja's parser or for Python's
            raise ExlkitError(f"The chat template does not compile: {error}") from None

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        now: datetime | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the text of a chat, with the messages and tools passed to the template unchanged.

        `add_generation_prompt` asks the template to open the assistant's next turn. `now` is the
        time that it sees, by default the local time. `chat_template_kwargs` holds any other
        variables, such as `enable_thinking`. Raises RequestError if the template refuses the
        messages, fails, or passes its bounds on time or size.
        """

        def strftime_now(pattern: str) -> str:
            return _format_in_english(now or datetime.now(), pattern)

        variables = {
            **self._special_tokens,
            "documents": None,
            **(chat_template_kwargs or {}),
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "raise_exception": _raise_exception,
            "strftime_now": strftime_now,
        }
        try:
            items = len(messages) + len(tools or ())
            set_deadline(min(_BASE_SECONDS + _SECONDS_PER_ITEM * items, _MAX_SECONDS))
            return self._template.render(variables)
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(f"The chat template rejected these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and changes nothing in the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Write plain JSON. Jinja's own filter sorts keys and escapes HTML, unlike training data."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_in_english(moment: datetime, pattern: str) -> str:
    """Format a time with English names, so that a prompt does not change with the locale."""
    month = _MONTHS[moment.month - 1]
    day = _DAYS[moment.weekday()]
    names = {"%B": month, "%b": month[:3], "%A": day, "%a": day[:3]}
    return moment.strftime(re.sub("%.", lambda code: names.get(code[0], code[0]), pattern))
