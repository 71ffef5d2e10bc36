"""Measures how well a model predicts a text file. Lower is better.

Figures are comparable only for the same text, tokenizer and window.
"""

import argparse
import dataclasses
import json
from pathlib import Path

from exlkit.cli import flags
from exlkit.loading.settings import Settings
from exlkit.model import load
from exlkit.util.files import read_text
from exlkit.util.keywords import integer
from exlkit.util.progress import stderr_is_terminal
from kernels_bench.perplexity import measure_perplexity

EXAMPLES = """\
  exlkit perplexity book.txt -m models/llama-exl2
  exlkit perplexity book.txt -n 8192 -l 2048 --json"""

_DEFAULT_WINDOW = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help=f"scored in windows of -l tokens ({_DEFAULT_WINDOW})"
    )
    parser.add_argument("-m", "--model", help=f"{flags.MODEL_HELP} (the starter model)")
    parser.add_argument(
        *("-n", "--max-tokens", "--max_tokens"),
        dest="limit",
        type=flags.flag_type(integer(2)),
        metavar="N",
        help="use only the first N tokens",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    flags.add_config(parser)
    flags.add_keywords(parser, "loading", Settings)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    settings, text = flags.pick(values, Settings), read_text(arguments.file)
    with load(values.get("model"), **settings) as model:
        window = settings.get("context", min(model.info.context, _DEFAULT_WINDOW))
        progress = settings.get("progress", stderr_is_terminal())
        found = measure_perplexity(model, text, window, arguments.limit, progress)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        print(
            f"perplexity {found.perplexity:.4f} ± {found.standard_error:.4f} "
            f"over {found.tokens} tokens, in windows of {found.window}"
        )
    return 0
