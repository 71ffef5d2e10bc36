"""Makes flags from the keywords of `load` and of a request, and merges them with configs."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from exlkit.cli import file_values
from exlkit.cli.config_files import read_config
from exlkit.cli.option_values import warn_if_mistyped
from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.util.errors import ExlkitError
from exlkit.util.keywords import ValueType, keyword_fields, keyword_names

MODEL_HELP = "a folder, or a hub name with an optional @revision"
# What --think sets in the chat template, as Qwen3 and others spell it.
THINKING_VARIABLE = "enable_thinking"

# Keys that cannot stand together. Setting one removes these from the configs that came before.
_CONFLICTING_KEYS = {
    "rope_scale": ["rope_yarn"],
    "rope_yarn": ["rope_scale"],
    "shape": ["model"],
    "ngram_draft": ["draft_model"],
    "draft_model": ["ngram_draft"],
    **{name: [other for other in CONSTRAINTS if other != name] for name in CONSTRAINTS},
    "model": ["shape", "format", "bits", "group_size"],
}


def add_keywords(
    parser: argparse.ArgumentParser, title: str, cls: Any, skip: Collection[str] = ()
) -> Any:
    """Add a flag for each field of a dataclass of keywords, and return their argument group.

    Every flag defaults to None, so that one that is absent does not override a config.
    """
    group = parser.add_argument_group(title)
    for field in keyword_fields(cls):
        if field.name in skip:
            continue
        behaviour = _flag_behaviour(field.metadata["value_type"])
        names = ["--" + field.name.replace("_", "-")]
        if field.metadata["short"]:
            names.insert(0, field.metadata["short"])
        group.add_argument(*names, dest=field.name, help=field.metadata["help"], **behaviour)
        if "_" in field.name:
            # The spelling with underscores works too, but would only lengthen the help.
            alias = f"--{field.name}"
            group.add_argument(alias, dest=field.name, help=argparse.SUPPRESS, **behaviour)
    return group


def _flag_behaviour(value_type: ValueType) -> dict[str, Any]:
    """Return the keywords of `add_argument` that make a flag take this type of value."""
    if value_type.parse is None:
        return {"action": argparse.BooleanOptionalAction}
    return {
        "action": "append" if value_type.repeats else "store",
        "type": flag_type(value_type),
        "metavar": value_type.metavar,
    }


def flag_type(value_type: ValueType) -> Callable[[str], Any]:
    """Return the function with which argparse parses and checks a flag's text."""

    def parse(text: str) -> Any:
        assert value_type.parse is not None
        try:
            if file_values.may_name_file(value_type):
                value = file_values.text_or_file(value_type, text)
            else:
                value = value_type.parse(text)
            value_type.accept([value] if value_type.repeats else value)
        except ExlkitError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        except (ValueError, OverflowError):
            raise argparse.ArgumentTypeError(f"{text!r} should be {value_type.expected}") from None
        return value

    return parse


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a TOML file of these options; flags and later files override it",
    )


def pick(values: dict[str, Any], cls: Any) -> dict[str, Any]:
    """Return the values that are keywords of a dataclass, or raise if it does not accept them."""
    keywords = {name: values[name] for name in keyword_names(cls) if name in values}
    cls(**keywords)
    return keywords


def chosen_values(
    arguments: argparse.Namespace, read: Callable[[Path], dict[str, Any]] = read_config
) -> dict[str, Any]:
    """Merge the config files in their order, and then the flags. A later value wins.

    Template variables are merged one by one, and `think` becomes one of them.
    """
    layers = [read(path) for path in arguments.config]
    layers.append({name: value for name, value in vars(arguments).items() if value is not None})
    values: dict[str, Any] = {}
    for layer in layers:
        for key in layer:
            for conflicting_key in _CONFLICTING_KEYS.get(key, ()):
                values.pop(conflicting_key, None)
        variables = values.get("chat_template_kwargs", {}) | _template_variables(layer)
        values |= layer
        values.pop("think", None)
        if variables or "chat_template_kwargs" in values:
            values["chat_template_kwargs"] = variables
    for name, value in values.items():
        warn_if_mistyped(name, value)
    if arguments.quiet:
        values.setdefault("progress", False)
    return values


def _template_variables(layer: dict[str, Any]) -> dict[str, Any]:
    """Return the template variables that one config, or the flags, set."""
    options = Options(chat_template_kwargs=layer.get("chat_template_kwargs"))
    variables = dict(options.chat_template_kwargs or {})
    if "think" in layer:
        variables[THINKING_VARIABLE] = layer["think"]
    return variables
