"""The options of one request."""

import copy
import dataclasses
import json
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from exlkit.chat.calls import bad_tool_error
from exlkit.chat.messages import Message
from exlkit.util.errors import RequestError, errors_as
from exlkit.util.keywords import (
    SWITCH,
    TEXT,
    ValueType,
    check_keywords,
    integer,
    is_integer,
    keyword,
    number,
    require,
    set_keywords,
)

Prompt = str | Sequence[int] | Sequence[Message]
LogitsProcessor = Callable[[list[int], NDArray[np.float32]], ArrayLike | None]

# The options that each hold a reply to a grammar.
CONSTRAINTS = ("schema", "regex", "choices", "grammar")

MAX_LIST_CHARACTERS = 250_000
_LIST_LIMIT = f", of at most {MAX_LIST_CHARACTERS:,} characters in all"

# What exlkit itself passes to a chat template.
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


def _accept_stops(value: Any) -> tuple[str | int, ...]:
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    stops: list[str | int] = []
    characters = 0
    for item in items:
        if isinstance(item, str):
            stops.append(item)
            characters += len(item) + 1
        else:
            require(is_integer(item) and item >= 0)
            stops.append(int(item))
            characters += 1
        require(characters <= MAX_LIST_CHARACTERS)
    return tuple(stops)


def _accept_biases(value: Any) -> dict[int, float]:
    """Accept ids as strings too, as JSON and TOML write them, and the pairs that flags give."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    require(isinstance(pairs, list) and all(isinstance(pair, tuple) for pair in pairs))
    for token, bias in pairs:
        require(token.isdecimal() if isinstance(token, str) else is_integer(token) and token >= 0)
        require(isinstance(bias, numbers.Real) and not isinstance(bias, bool))
        require(bias == -math.inf or abs(bias) < 1e30)
    return {int(token): float(bias) for token, bias in pairs}


def _parse_bias(text: str) -> tuple[str, float]:
    token, bias = text.split("=")
    return token, float(bias)


def _accept_strings(value: Any) -> tuple[str, ...]:
    strings = _accept_stops(value)
    require(all(isinstance(item, str) for item in strings))
    return tuple(map(str, strings))


def _as_json(value: Any) -> Any:
    """Parse JSON text, or copy a value, so that its owner cannot change a running request."""
    try:
        return json.loads(value if isinstance(value, str) else json.dumps(value, allow_nan=False))
    except (TypeError, RecursionError):
        raise ValueError from None


def _accept_schema(value: Any) -> Any:
    is_pydantic = isinstance(value, type) and hasattr(value, "model_json_schema")
    schema = _as_json(value.model_json_schema() if is_pydantic else value)
    require(isinstance(schema, dict) or schema is True)
    return {} if schema is True else schema


def _accept_tools(value: Any) -> Any:
    tools = _as_json(value)
    require(isinstance(tools, list))
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict):
            raise bad_tool_error(tool, index)
    return tools


def _accept_tool_choice(value: Any) -> Any:
    require(isinstance(value, str | Mapping))
    return value if isinstance(value, str) else _as_json(value)


def _accept_variables(value: Any) -> Any:
    variables = _as_json(value)
    require(isinstance(variables, dict) and not variables.keys() & set(_RESERVED_VARIABLES))
    return variables


def _accept_function(value: Any) -> Any:
    require(callable(value))
    return value


def _accept_prompt(value: Any) -> Any:
    """Accept what may be a prompt. Encoding it checks the rest."""
    value = value.tolist() if hasattr(value, "tolist") else value
    require(isinstance(value, str | list | tuple | range))
    return value if isinstance(value, str) else tuple(value)


def _accept_images(value: Any) -> tuple[Any, ...]:
    """Accept what may be images and videos. Opening them checks the rest."""
    require(isinstance(value, list | tuple))
    return tuple(tuple(item) if isinstance(item, list) else item for item in value)


_STRINGS = ValueType(
    "a string, or a list of them" + _LIST_LIMIT, _accept_strings, str, "TEXT", repeats=True
)
# The command line reads a file in place of a value whose metavar ends in FILE.
_SCHEMA = ValueType("a JSON Schema, or a Pydantic class", _accept_schema, str, "JSON|FILE")
_TOOLS = ValueType("a list of tools in OpenAI's form", _accept_tools, str, "JSON|FILE")
_TOOL_CHOICE = ValueType(
    '"auto", "none", "required" or one of the tools',
    _accept_tool_choice,
    str,
    "auto|none|required|NAME",
)
_VARIABLES = ValueType(
    f"a JSON object of variables other than {', '.join(_RESERVED_VARIABLES)}",
    _accept_variables,
    str,
    "JSON|FILE",
)
_GRAMMAR = dataclasses.replace(TEXT, metavar="TEXT|FILE")
_STOPS = ValueType(
    "a string, a token id, or a list of them" + _LIST_LIMIT,
    _accept_stops,
    str,
    "TEXT",
    repeats=True,
)
_BIASES = ValueType(
    "token ids with the numbers to add to their logits",
    _accept_biases,
    _parse_bias,
    "ID=X",
    repeats=True,
)
_PROBABILITY = number("a number from 0 to 1", lambda value: 0 <= value <= 1)
_FUNCTION = ValueType("a function of token ids and logits", _accept_function, None)
_PROMPT = ValueType("a string, a list of token ids or a list of messages", _accept_prompt, None)
_IMAGES = ValueType("a list of images", _accept_images, None)
_PENALTY = number("a number from -100 to 100", lambda value: abs(value) <= 100)


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """How to generate a reply. Every call that takes these as keywords also takes this object.

    A sampling option left as None takes the model's default. A value of the wrong type or range
    raises `RequestError`. docs/reference.md describes each option.
    """

    max_tokens: int | None = keyword(integer(0), "most tokens to generate (no limit)", short="-n")
    min_tokens: int = keyword(integer(0), "tokens to generate before EOS or a stop (0)", default=0)
    temperature: float | None = keyword(
        number("a number from 0 to 1000", lambda value: 0 <= value <= 1000), "0 is greedy"
    )
    top_k: int | None = keyword(integer(0), "keep the N likeliest tokens; 0 is off")
    top_p: float | None = keyword(
        _PROBABILITY, "keep the likeliest tokens that add up to X; 1 is off"
    )
    min_p: float | None = keyword(_PROBABILITY, "drop tokens under X times the best one; 0 is off")
    typical_p: float | None = keyword(
        _PROBABILITY, "keep the most typical tokens that add up to X; 1 is off"
    )
    xtc_probability: float = keyword(
        _PROBABILITY, "how often to exclude the top choices; 0 is off", default=0.0
    )
    xtc_threshold: float = keyword(
        _PROBABILITY, "the probability that makes a top choice (0.1)", default=0.1
    )
    repetition_penalty: float | None = keyword(
        number("a number from 0.01 to 100", lambda value: 0.01 <= value <= 100),
        "divides the logits of tokens in the prompt or reply; 1 is off",
    )
    presence_penalty: float | None = keyword(_PENALTY, "taken once from each token in the reply")
    frequency_penalty: float | None = keyword(
        _PENALTY, "taken for each use of a token in the reply"
    )
    penalize_prompt: bool = keyword(
        SWITCH, "presence and frequency count the prompt too", default=False
    )
    dry_multiplier: float = keyword(
        number("a number from 0 to 100", lambda value: 0 <= value <= 100),
        "the penalty for extending a repeated phrase; 0 is off",
        default=0.0,
    )
    dry_base: float = keyword(
        number("a number from 1 to 100", lambda value: 1 <= value <= 100),
        "how that penalty grows with each token of the phrase (1.75)",
        default=1.75,
    )
    dry_allowed_length: int = keyword(integer(1), "tokens that may repeat freely (2)", default=2)
    dry_range: int = keyword(integer(0), "how far back to look for repeats; 0 is all", default=0)
    dry_sequence_breakers: Sequence[str | int] = keyword(
        _STOPS, "a phrase ends at a token that holds this text", default=("\n", ":", '"', "*")
    )
    logit_bias: Mapping[int, float] | None = keyword(
        _BIASES, "add to a token's logit; -inf bans it"
    )
    seed: int | None = keyword(integer(-(2**63), 2**64), "makes sampling repeatable")
    stop: str | int | Sequence[str | int] = keyword(
        _STOPS, "also end at this text; may be repeated", default=()
    )
    banned_strings: Sequence[str] = keyword(
        _STRINGS, "never write this text, in any case; may be repeated", default=()
    )
    token_healing: bool = keyword(
        SWITCH, "let the model choose the prompt's last token again, and extend it", default=False
    )
    schema: Any = keyword(_SCHEMA, "the reply is JSON that follows this JSON Schema")
    regex: str | None = keyword(TEXT, "the reply matches this regular expression")
    choices: Sequence[str] | None = keyword(_STRINGS, "the reply is one of these; repeat it")
    grammar: str | None = keyword(_GRAMMAR, "the reply follows this Lark or GBNF grammar")
    tools: Sequence[Mapping[str, Any]] | None = keyword(_TOOLS, "tools that the model may call")
    tool_choice: str | Mapping[str, Any] | None = keyword(
        _TOOL_CHOICE, "whether the reply may or must call a tool, or which one"
    )
    parallel_tool_calls: bool = keyword(SWITCH, "allow several calls in one reply", default=True)
    chat_template_kwargs: Mapping[str, Any] | None = keyword(
        _VARIABLES, "further variables for the chat template"
    )
    continue_final_message: bool = keyword(
        SWITCH, "carry on the assistant's last message", default=False
    )
    separate_reasoning: bool = keyword(
        SWITCH, "keep a model's thinking out of the content", default=True
    )
    suffix: str | None = keyword(TEXT, "write what belongs between a raw prompt and this text")
    logprobs: int | None = keyword(integer(0, 100), "give log-probabilities, with N alternatives")
    logprobs_after_sampling: bool = keyword(
        SWITCH, "give those of the sampler's distribution, not the model's", default=False
    )
    ignore_eos: bool = keyword(SWITCH, "go on past EOS", default=False)
    decode_special_tokens: bool = keyword(SWITCH, "print special tokens, EOS too", default=False)
    adapter: str | None = keyword(TEXT, "which of the loaded LoRA adapters to use")
    logits_processor: LogitsProcessor | None = keyword(
        _FUNCTION, "edits each row of logits before sampling", python_only=True
    )
    guidance_scale: float | None = keyword(
        _PENALTY, "how far to steer away from negative_prompt; 1 is off", python_only=True
    )
    negative_prompt: Prompt | None = keyword(
        _PROMPT, "the second prompt of classifier-free guidance", python_only=True
    )
    images: Sequence[Any] = keyword(
        _IMAGES, "the images or videos of a raw prompt", default=(), python_only=True
    )
    read_ahead: int | None = keyword(
        integer(1), "pause the reply while this many chunks are unread", python_only=True
    )

    def __post_init__(self) -> None:
        with errors_as(RequestError):
            check_keywords(self)
        self._check_combination()

    def _check_combination(self) -> None:
        exclusive = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if self.token_healing:
            exclusive.append("token_healing")
            if self.suffix:
                exclusive.append("suffix")
            if self.tool_choice not in (None, "auto", "none"):
                exclusive.append("tool_choice")
        if len(exclusive) > 1:
            names = " and ".join(exclusive)
            raise RequestError(f"{names} each decide how the reply may begin. Give only one.")
        if (self.guidance_scale is None) != (self.negative_prompt is None):
            raise RequestError("guidance_scale and negative_prompt go together. Give both.")
        if self.images and self.suffix:
            raise RequestError("images cannot be combined with suffix. Leave one of them out.")
        if self.choices is not None and not self.choices:
            raise RequestError("choices is empty, and should hold at least one string.")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens is {self.min_tokens}, and should be at most max_tokens, which is "
                f"{self.max_tokens}."
            )

    @property
    def stops(self) -> tuple[str | int, ...]:
        """The option `stop` as a tuple, however it was given."""
        assert isinstance(self.stop, tuple)
        return self.stop

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Options":
        """Return a copy in which the options that are None take these values."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return with_changes(self, unset)


def with_changes(options: Options, changes: Mapping[str, Any]) -> Options:
    """Return options with some values changed.

    Unlike `dataclasses.replace`, it does not check and copy the others again. So the n choices of a
    request, which differ only in their seeds, share its long lists.
    """
    changed = copy.copy(options)
    with errors_as(RequestError):
        set_keywords(changed, changes)
    changed._check_combination()
    return changed


def constraint_name(options: Options) -> str | None:
    """Return which of `schema`, `regex`, `choices` and `grammar` is given, if any."""
    return next((name for name in CONSTRAINTS if getattr(options, name) is not None), None)


class OptionKeywords(TypedDict, total=False):
    """The fields of `Options` as keywords, for type checkers and editors."""

    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    typical_p: float | None
    xtc_probability: float
    xtc_threshold: float
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalize_prompt: bool
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_range: int
    dry_sequence_breakers: Sequence[str | int]
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | int | Sequence[str | int]
    banned_strings: Sequence[str]
    token_healing: bool
    schema: Any
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool
    separate_reasoning: bool
    suffix: str | None
    logprobs: int | None
    logprobs_after_sampling: bool
    ignore_eos: bool
    decode_special_tokens: bool
    adapter: str | None
    logits_processor: LogitsProcessor | None
    guidance_scale: float | None
    negative_prompt: Prompt | None
    images: Sequence[Any]
    read_ahead: int | None
