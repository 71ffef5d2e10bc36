"""Runs a file of prompts, batched, and appends a JSON record for each row, in order.

After a kill or a failure, the same command goes on from where it stopped.
"""

import argparse
import difflib
import logging
from contextlib import ExitStack
from pathlib import Path

from exlkit.cli import flags, prompts
from exlkit.cli.batch.input_file import FORMATS, InputFile, open_input
from exlkit.cli.batch.output_file import is_from_first_release, open_output
from exlkit.cli.batch.resuming import Batch, retry_path_of
from exlkit.cli.batch.rows import FIELDS_BY_FOLDED_NAME
from exlkit.cli.option_values import folded
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.keywords import integer

EXAMPLES = """\
  exlkit batch prompts.txt -o out.jsonl -n 200
  exlkit batch reviews.csv -m MODEL -o labels.jsonl --choices positive --choices negative
  exlkit batch prompts.txt -o out.jsonl -n 200 --retry-errors"""

# Other tools' names for our fields, folded. Spelling alone would not lead to these.
_OTHER_TOOLS_NAMES = {
    "temp": "temperature",
    "maxnewtokens": "max_tokens",
    "maxcompletiontokens": "max_tokens",
    "systemprompt": "system",
    "stopsequences": "stop",
}
_MAX_NAMED_FIELDS = 50

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="JSON Lines, CSV with a prompt column, or a prompt on each line")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="JSON Lines to append to")
    add("--format", choices=FORMATS, help="of the input (by its name's ending)")
    add(
        "--quotes",
        action=argparse.BooleanOptionalAction,
        help="whether a table's cells may be quoted, or a quote is just a character",
    )
    add(
        *("--batch-size", "--batch_size"),
        type=flags.flag_type(integer(1, 4096)),
        default=64,
        metavar="N",
        help="most rows in progress at once (64)",
    )
    add(
        *("--retry-errors", "--retry_errors"),
        action="store_true",
        help="also run the rows that failed before, and replace their records",
    )
    add(
        *("--allow-changes", "--allow_changes"),
        action="store_true",
        help="go on with another model or other options than the output was made with",
    )
    prompts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    values = flags.chosen_values(arguments)
    flags.pick(values, Settings)
    flags.pick(values, Options)
    prompts.check_raw(values)
    _check_paths(arguments.input, arguments.output)

    is_old_output = is_from_first_release(arguments.output)
    quotes = arguments.quotes
    if is_old_output and quotes is None:
        quotes = True  # as that output's rows were read
    with ExitStack() as resources:
        source = resources.enter_context(open_input(arguments.input, arguments.format, quotes))
        _check_rows(source)
        output = resources.enter_context(open_output(arguments.output))
        first_release_digests = source.first_release_digests() if is_old_output else set()
        Batch(arguments, values, source, first_release_digests, resources).complete(output)
    return 0


def _check_paths(source: Path, output: Path) -> None:
    for path in (source, output):
        is_stream = str(path) == "-" and not path.exists()
        if is_stream or (path.exists() and not path.is_file()):
            raise ExlkitError(f"{path} is not a plain file, which resuming needs.")
    for path in (output, retry_path_of(output)):
        if source.exists() and path.exists() and source.samefile(path):
            raise ExlkitError(f"{path} is both the input and the output. Choose another for -o.")


def _check_rows(source: InputFile) -> None:
    """Read the whole input before a model is loaded, and name the fields that set nothing."""
    has_rows = False
    other_names: dict[str, None] = {}
    for row in source.rows():
        has_rows = True
        if row.error is None and len(other_names) < _MAX_NAMED_FIELDS:
            other_names |= dict.fromkeys(row.other_fields)
    if not has_rows:
        raise ExlkitError(f"{source.path} has no rows.")
    if other_names:
        listed = ", ".join(other_names)[:1000]
        _log.info("These are not options, so they are only copied to the records: %s", listed)
    known_names = FIELDS_BY_FOLDED_NAME | _OTHER_TOOLS_NAMES
    for name in other_names:
        for near_name in difflib.get_close_matches(folded(name)[:100], known_names, 1, 0.87):
            _log.warning(
                "%s: %s is not an option, and changes no reply. Did you mean %s?",
                *(source.path, short_repr(name), known_names[near_name]),
            )
