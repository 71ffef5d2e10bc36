"""The flags that `generate`, `chat` and `batch` share, and how their text becomes a prompt."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from exlkit.chat.messages import join_content
from exlkit.cli import file_values, flags, stdin
from exlkit.generation.options import Options, Prompt
from exlkit.loading.settings import Settings
from exlkit.model import Model
from exlkit.util.errors import ExlkitError, RequestError
from exlkit.util.files import read_text
from exlkit.util.keywords import integer

_log = logging.getLogger(__name__)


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
    generating.add_argument(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="switch a reasoning model's thinking on or off, if its template can",
    )
    flags.add_keywords(parser, "loading", Settings)


def add_file_argument(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(
        *("-f", "--file"),
        dest="files",
        action="append",
        default=[],
        metavar="FILE",
        help=f"{summary}; - is stdin; may be repeated",
    )


def read_files(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the name and the text of each file of -f."""
    files = []
    for name in names:
        if name == "-":
            files.append(("stdin", checked_file_text("stdin", stdin.read_all())))
        else:
            files.append((as_utf8(name), checked_file_text(name, read_text(Path(name)))))
    return files


def checked_file_text(name: str, text: str) -> str:
    """Return a file's text, or raise if it is not worth showing to a model."""
    if not text.strip():
        raise ExlkitError(f"{name} is empty.")
    if "\0" in text or text.startswith("%PDF-"):
        raise ExlkitError(f"{name} is not a text file. Convert it to plain text first.")
    return text


def with_files(text: str, files: Sequence[tuple[str, str]]) -> str:
    """Return a message in which the files come before the text. Several files get their names."""
    paragraphs = []
    for name, file_text in files:
        heading = f"{name}:\n" if len(files) > 1 else ""
        paragraphs.append(heading + file_text.removesuffix("\n"))
    if text:
        paragraphs.append(text)
    return "\n\n".join(paragraphs)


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


def check_options(model: Model, options: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Raise now for options that this model would refuse with any prompt, such as a bad regex."""
    model.stream(as_prompt(model, "?", values), **options).cancel()


def warn_if_thinking_is_fixed(model: Model, options: Mapping[str, Any]) -> None:
    """Warn that --think or --no-think does nothing, if the template never reads its variable."""
    is_asked = flags.THINKING_VARIABLE in options.get("chat_template_kwargs", {})
    if is_asked and flags.THINKING_VARIABLE not in (model.info.chat_template or ""):
        _log.warning(
            "This model's chat template has no %s, so its thinking cannot be switched on or off.",
            flags.THINKING_VARIABLE,
        )


def warn_if_no_adapter_is_chosen(settings: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    """Warn that a single request leaves all the named adapters unused."""
    if Settings(lora=settings.get("lora")).names_its_adapters and "adapter" not in options:
        _log.warning("This is the base model. Choose a named adapter with --adapter NAME.")


def is_chat(model: Model, values: Mapping[str, Any], images: Sequence[Any]) -> bool:
    """Return whether text goes through the chat template."""
    if values.get("raw"):
        return False
    needs_template = values.get("system") is not None or bool(images)
    return needs_template or model.info.chat_template is not None


def as_prompt(
    model: Model, text: str, values: Mapping[str, Any], images: Sequence[Any] = ()
) -> Prompt:
    """Return the text as a chat of one user message, or as it is where no template applies."""
    check_raw(values)
    system = values.get("system")
    if images and values.get("raw"):
        raise RequestError("An image needs the chat template, so it cannot go with --raw.")
    if not is_chat(model, values, images):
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
