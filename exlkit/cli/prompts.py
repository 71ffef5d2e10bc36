"""The flags that `generate`, `chat` and `batch` share, and how their text becomes a prompt."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from exlkit.chat.messages import join_content
from exlkit.cli import file_values, flags
from exlkit.generation.options import Options
from exlkit.generation.prompts import Prompt
from exlkit.loading.settings import Settings
from exlkit.model import Model
from exlkit.util.errors import RequestError
from exlkit.util.keywords import integer


def add_arguments(parser: argparse.ArgumentParser, can_be_raw: bool = True) -> None:
    parser.add_argument("-m", "--model", help=f"{flags.MODEL_HELP} (the starter model)")
    if can_be_raw:
        parser.add_argument(
            "--raw",
            action=argparse.BooleanOptionalAction,
            help="continue the prompt as it is, with no chat template",
        )
    parser.add_argument("--system", type=_system_text, metavar="TEXT", help="a system message")
    parser.add_argument(
        *("--system-file", "--system_file"),
        dest="system",
        type=file_values.read_system_file,
        metavar="FILE",
        help="read the system message from a file",
    )
    flags.add_config(parser)
    generating = flags.add_keywords(parser, "generating", Options)
    generating.add_argument(
        "--stop-id",
        dest="stop",
        action="append",
        type=flags.flag_type(integer(0)),
        metavar="ID",
        help="also end at this token id; may be repeated",
    )
    flags.add_keywords(parser, "loading", Settings)


def _system_text(argument: str) -> str:
    file_values.warn_if_system_names_file(argument, "--system-file")
    return as_utf8(argument)


def as_utf8(argument: str) -> str:
    """Decode as UTF-8 the bytes of an argument that an ASCII locale left undecoded."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def check_raw(values: Mapping[str, Any]) -> None:
    """Raise if the values ask for both a raw prompt and a system message."""
    if values.get("raw") and values.get("system") is not None:
        raise RequestError("A system message needs the chat template, so it cannot go with --raw.")


def as_prompt(
    model: Model, text: str, values: Mapping[str, Any], images: Sequence[Any] = ()
) -> Prompt:
    """Return the text as a chat of one user message, or as it is where no template applies."""
    check_raw(values)
    system = values.get("system")
    if images and values.get("raw"):
        raise RequestError("An image needs the chat template, so it cannot go with --raw.")
    if values.get("raw"):
        return text
    needs_template = system is not None or bool(images)
    if model.info.chat_template is None and not needs_template:
        return text
    messages = [user_message(text, images)]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def user_message(text: str, images: Sequence[Any]) -> dict[str, Any]:
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": join_content(parts, text)}


def describe_ending(finish_reason: str) -> str:
    """Return the finish reason with a few words that explain it."""
    explanations = {
        "eos": "the model ended its reply",
        "stop": "a stop condition was met",
        "length": "max_tokens was reached",
        "context": "the context is full; raise -l for more",
        "cancelled": "interrupted",
    }
    return f"finished: {finish_reason} ({explanations[finish_reason]})"
