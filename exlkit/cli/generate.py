"""Streams a reply to stdout. Notices and metrics go to stderr."""

import argparse
import dataclasses
import json
import sys

from exlkit.cli import flags, prompts, stdin
from exlkit.cli.main import INTERRUPTED
from exlkit.cli.reply_text import TextView
from exlkit.cli.terminal import follow, print_logprobs, write_reply
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.model import load
from exlkit.util.errors import ExlkitError

EXAMPLES = """\
  exlkit generate "Why is the sky blue?"
  exlkit generate -f notes.txt "Summarise these notes."
  exlkit generate -m OWNER/NAME@4.0bpw --raw -n 200 "def fib(n):"
  exlkit generate --config configs/precise.toml < question.txt"""


class _DefaultPrompt(str):
    """The `-` that stands in for a missing prompt. Its type tells it from one that was typed."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", default=_DefaultPrompt("-"), help="read from stdin when absent or -")
    prompts.add_file_argument(parser, "put a file's text before the prompt")
    add("--image", action="append", default=[], metavar="FILE", help="show it too; may be repeated")
    add("--json", action="store_true", help="print the whole result as JSON")
    add("--plain", action="store_true", help="print what the model wrote, with nothing dimmed")
    prompts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings = flags.pick(values, Settings)
    options = flags.pick(values, Options)
    prompts.check_raw(values)
    files = prompts.read_files(arguments.files)
    text, is_from_stdin = _read_prompt(arguments)

    with load(values.get("model"), **settings) as model:
        prompts.warn_if_thinking_is_fixed(model, options)
        prompts.warn_if_no_adapter_is_chosen(settings, options)
        # This comes after loading, which gives the program that feeds a pipe some time to write.
        if not is_from_stdin and "-" not in arguments.files:
            stdin.warn_if_unread()
        if prompts.is_chat(model, values, arguments.image):
            if is_from_stdin:
                text = text.removesuffix("\n")  # it ends the file, and is no part of a message
            text = prompts.with_files(text, files)
        else:
            text = "".join(file_text for _, file_text in files) + text
        stream = model.stream(prompts.as_prompt(model, text, values, arguments.image), **options)
        show_progress = values.get("progress", True)
        if arguments.json:
            result = follow(stream, lambda chunk: None, show_progress)
            print(json.dumps(dataclasses.asdict(result)), flush=True)
        else:
            view = TextView(options, arguments.plain)
            result = follow(stream, view.add, show_progress)
            if view.last_character != "\n":
                write_reply("\n")
            print_logprobs(result, model.tokenizer)
    if not arguments.quiet:
        ending = prompts.describe_ending(result.finish_reason)
        print(f"\n{result.metrics}\n{ending}", file=sys.stderr)
    return INTERRUPTED if result.finish_reason == "cancelled" else 0


def _read_prompt(arguments: argparse.Namespace) -> tuple[str, bool]:
    """Return the prompt without the files of -f, and whether it came from stdin."""
    if isinstance(arguments.prompt, _DefaultPrompt) and arguments.files:
        return "", False
    if arguments.prompt != "-":
        return prompts.as_utf8(arguments.prompt), False
    text = stdin.read_all()
    if not text.strip():
        raise ExlkitError("The prompt is empty. Give one as an argument, or on stdin.")
    return text, True
