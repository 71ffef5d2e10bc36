"""Streams a reply to stdout. Notices and metrics go to stderr."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from exlkit.cli import flags
from exlkit.cli.main import INTERRUPTED
from exlkit.cli.terminal import write_reply
from exlkit.errors import ExlkitError
from exlkit.files import MAX_TEXT_BYTES, decode_text
from exlkit.generation.options import Options
from exlkit.generation.results import Result
from exlkit.keywords import whole
from exlkit.model import Model, Prompt, load
from exlkit.settings import Settings

EXAMPLES = """\
  exlkit generate "Why is the sky blue?"
  exlkit generate -m OWNER/NAME@4.0bpw --raw -n 200 "def fib(n):"
  exlkit generate --config configs/precise.toml < question.txt"""

_ENDINGS = {
    "eos": "the model ended its reply",
    "stop": "a stop condition was met",
    "length": "raise -n for more",
    "context": "the context is full; raise -l for more",
    "cancelled": "interrupted",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="read from stdin when absent")
    parser.add_argument("-m", "--model", help=f"{flags.MODEL_HELP} (the starter model)")
    parser.add_argument(
        "--raw",
        action=argparse.BooleanOptionalAction,
        help="continue the prompt as it is, with no chat template",
    )
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    flags.add_config(parser)
    flags.add_keywords(parser, "generating", Options)
    parser.add_argument(
        "--stop-id",
        dest="stop",
        action="append",
        type=flags.flag_type(whole(0)),
        metavar="ID",
        help="also end at this token id; may be repeated",
    )
    flags.add_keywords(parser, "loading", Settings)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings, options = flags.pick(values, Settings), flags.pick(values, Options)
    if values.get("raw") and "system" in values:
        raise ExlkitError("A system message needs the chat template, so it cannot go with --raw.")
    text = _read_stdin() if arguments.prompt is None else arguments.prompt

    with load(values.get("model"), **settings) as model:
        stream = model.stream(_prompt(model, text, values), **options)
        status = 0
        try:
            for chunk in stream:
                if not arguments.json:
                    write_reply(chunk.text)
        except KeyboardInterrupt:
            stream.cancel()
            status = INTERRUPTED
        _report(stream.result, arguments)
    return status


def _read_stdin() -> str:
    if sys.stdin is None:
        raise ExlkitError("There is no prompt, and stdin is closed. Give one as an argument.")
    if sys.stdin.isatty():
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print(f"Type a prompt, then {end} on a line of its own.", file=sys.stderr)
    data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise ExlkitError(f"stdin has more than {MAX_TEXT_BYTES:,} bytes. Shorten the prompt.")
    if not (text := decode_text(data, "stdin")).strip():
        raise ExlkitError("The prompt is empty. Give one as an argument, or on stdin.")
    return text


def _prompt(model: Model, text: str, values: dict[str, Any]) -> Prompt:
    if values.get("raw") or (model.info.chat_template is None and "system" not in values):
        return text
    if "prompt" not in values:  # the newline that ends a file is no part of the message
        text = text.removesuffix("\n")
    system = [{"role": "system", "content": values["system"]}] if "system" in values else []
    return [*system, {"role": "user", "content": text}]


def _report(result: Result, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
    elif not result.text.endswith("\n"):
        print()
    sys.stdout.flush()
    if not arguments.quiet:
        ending = f"{result.finish_reason} ({_ENDINGS[result.finish_reason]})"
        print(f"\n{result.metrics}\nfinished: {ending}", file=sys.stderr)
