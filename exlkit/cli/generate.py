"""Streams a reply to stdout. Notices and metrics go to stderr."""

import argparse
import dataclasses
import json
import sys

from exlkit.cli import flags, prompts
from exlkit.cli.main import INTERRUPTED
from exlkit.cli.terminal import follow, write_reply
from exlkit.generation.options import Options
from exlkit.generation.results import Result
from exlkit.loading.settings import Settings
from exlkit.model import load
from exlkit.util.errors import ExlkitError
from exlkit.util.files import MAX_CONFIG_BYTES, decode_text, read_within

EXAMPLES = """\
  exlkit generate "Why is the sky blue?"
  exlkit generate -m OWNER/NAME@4.0bpw --raw -n 200 "def fib(n):"
  exlkit generate --config configs/precise.toml < question.txt"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default="-", help="read from stdin when absent or -")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="show it too; may be repeated"
    )
    prompts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings = flags.pick(values, Settings)
    options = flags.pick(values, Options)
    prompts.check_raw(values)
    text = _read_stdin() if arguments.prompt == "-" else prompts.as_utf8(arguments.prompt)

    with load(values.get("model"), **settings) as model:
        prompt = prompts.as_prompt(model, text, values, arguments.image)
        if arguments.prompt == "-" and not isinstance(prompt, str):
            # The newline that ends a file is no part of a message.
            prompt = prompts.as_prompt(model, text.removesuffix("\n"), values, arguments.image)
        stream = model.stream(prompt, **options)
        result = follow(stream, (lambda _: None) if arguments.json else write_reply)
        _report(result, arguments)
    return INTERRUPTED if result.finish_reason == "cancelled" else 0


def _read_stdin() -> str:
    if sys.stdin is None:
        raise ExlkitError("There is no prompt, and stdin is closed. Give one as an argument.")
    if sys.stdin.isatty():
        end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print(f"Type a prompt, then {end} on a line of its own.", file=sys.stderr)
    data = read_within(sys.stdin.buffer, MAX_CONFIG_BYTES, "stdin")
    text = decode_text(data, "stdin")
    if not text.strip():
        raise ExlkitError("The prompt is empty. Give one as an argument, or on stdin.")
    return text


def _report(result: Result, arguments: argparse.Namespace) -> None:
    if arguments.json:
        print(json.dumps(dataclasses.asdict(result)))
    elif not result.text.endswith("\n"):
        print()
    sys.stdout.flush()
    if not arguments.quiet:
        print(
            f"\n{result.metrics}\n{prompts.describe_ending(result.finish_reason)}", file=sys.stderr
        )
