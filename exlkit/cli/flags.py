"""Flags for the keywords of `load` and of a request, and the TOML file that can hold them."""

import argparse
import dataclasses
import os
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError, did_you_mean, error_context, short_repr
from exlkit.util.files import read_text
from exlkit.util.keywords import SWITCH, TEXT, ValueType, keyword_names

MODEL_HELP = "a folder, or a hub name with an optional @revision"

_PATH_KEYS = ("model", "draft_model", "chat_template", "llama_bench")
# Keys that cannot stand together. A later one replaces its rivals.
_REPLACES = {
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
    """Returns the group. Each flag defaults to None, so that one not given overrides nothing."""
    group = parser.add_argument_group(title)
    for field in dataclasses.fields(cls):
        if field.name in skip:
            continue
        kind: ValueType = field.metadata["value_type"]
        how: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if kind.parse is not None:
            action = "append" if kind.repeats else "store"
            how = {"action": action, "type": flag_type(kind), "metavar": kind.metavar}
        names = filter(None, [field.metadata["short"], f"--{field.name.replace('_', '-')}"])
        group.add_argument(*names, dest=field.name, help=field.metadata["help"], **how)
        if "_" in field.name:
            group.add_argument(f"--{field.name}", dest=field.name, help=argparse.SUPPRESS, **how)
    return group


def parse_value(name: str, kind: ValueType, text: str) -> Any:
    """A keyword's value from text that someone typed, in a chat or a spreadsheet."""
    switches = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
    try:
        value = kind.parse(text) if kind.parse else switches[text.lower()]
    except (KeyError, ValueError):
        raise ExlkitError(f"{name} is {short_repr(text)}, and should be {kind.expected}.") from None
    return kind.check(name, [value] if kind.repeats else value)


def flag_type(kind: ValueType) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        assert kind.parse is not None
        try:
            value = kind.parse(text)
            kind.accept([value] if kind.repeats else value)
        except (ValueError, OverflowError):
            raise argparse.ArgumentTypeError(f"{text!r} should be {kind.expected}") from None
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
    """The keywords of one dataclass, checked before anything slow begins."""
    picked = {name: values[name] for name in keyword_names(cls) if name in values}
    cls(**picked)
    return picked


def read_toml(path: Path, known: Collection[str]) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ExlkitError(f"{path} is not valid TOML: {error}.") from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    with error_context(path):
        if len(values) < len(table):
            raise ExlkitError("One key is given twice, with - and with _. Remove one.")
        for key in [key for key in values if key not in known]:
            if isinstance(values[key], dict):
                raise ExlkitError(f"Keys go at the top level. Remove the line [{key}].")
            raise ExlkitError(f"There is no option named {key}. {did_you_mean(key, known)}")
    return values


def read_config(path: Path) -> dict[str, Any]:
    own = {"model": TEXT, "system": TEXT, "raw": SWITCH}
    values = read_toml(path, [*own, *keyword_names(Settings), *keyword_names(Options)])
    with error_context(path):
        for key in own.keys() & values.keys():
            own[key].check(key, values[key])
        pick(values, Settings)
        pick(values, Options)
    return with_paths_beside(path, values)


def with_paths_beside(config: Path, values: dict[str, Any]) -> dict[str, Any]:
    """A relative path is looked for beside the config first. Hub names pass through."""
    paths = {key: config.parent / values[key] for key in values.keys() & _PATH_KEYS}
    return values | {key: str(path) for key, path in paths.items() if os.path.lexists(path)}


def chosen_values(
    arguments: argparse.Namespace, read: Callable[[Path], dict[str, Any]] = read_config
) -> dict[str, Any]:
    """Config files in order, and then the flags."""
    values: dict[str, Any] = {}
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    for layer in (*map(read, arguments.config), given):
        for key in layer:
            for rival in _REPLACES.get(key, ()):
                values.pop(rival, None)
        values |= layer
    if arguments.quiet:
        values.setdefault("progress", False)
    return values
