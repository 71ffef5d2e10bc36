"""Runs a file of prompts, batched, and appends a JSON record for each row, in order.

After a kill, the same command goes on from where it stopped.
"""

import argparse
import dataclasses
import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from exlkit.cli import flags, prompts
from exlkit.cli.batch import output
from exlkit.cli.batch.rows import FORMATS, Row, format_of, read_rows
from exlkit.generation.options import CONSTRAINTS, Options
from exlkit.generation.stream import Stream
from exlkit.loading.settings import Settings
from exlkit.model import Model, load
from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.keywords import integer, keyword_fields
from exlkit.util.progress import stderr_is_terminal, tracked

EXAMPLES = """\
  exlkit batch prompts.txt -o out.jsonl -n 200
  exlkit batch reviews.csv -m MODEL -o labels.jsonl --choices positive --choices negative"""

_KINDS = {field.name: field.metadata["value_type"] for field in keyword_fields(Options)}
# A flag may name a file for these. A cell may not.
_GIVEN_AS_TEXT = ("schema", "grammar", "tools")
_USED = {"prompt", "messages", "system", "image", "images", *_KINDS}

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", type=Path, help="JSON Lines, CSV with a prompt column, or a prompt on each line")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="JSON Lines to append to")
    add("--format", choices=FORMATS, help="of the input (by its name's ending)")
    add(
        *("--batch-size", "--batch_size"),
        type=flags.flag_type(integer(1, 4096)),
        default=64,
        metavar="N",
        help="most rows in progress at once (64)",
    )
    prompts.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    values, source = flags.chosen_values(arguments), arguments.input
    settings, options = flags.pick(values, Settings), flags.pick(values, Options)
    prompts.check_raw(values)
    format_name = arguments.format or format_of(source)
    for path in (source, arguments.output):
        if path.exists() and not path.is_file():
            raise ExlkitError(f"{path} is not a plain file, which resuming needs.")
    if not (total := sum(1 for _ in read_rows(source, format_name))):
        raise ExlkitError(f"{source} has no rows.")

    with output.open_output(arguments.output) as file:
        rows = read_rows(source, format_name)
        done, failed = output.skip_finished(file, rows, source)
        if done:
            _log.info("%s already has %d of the %d rows.", arguments.output, done, total)
        if done < total:
            with load(values.get("model"), **settings) as model:
                # A mistake in the flags ends the run, and is not recorded against every row.
                model.stream(prompts.as_prompt(model, "?", values), **options).cancel()
                records = _records(model, rows, values, arguments.batch_size)
                progress = settings.get("progress", stderr_is_terminal())
                for record in tracked(records, "Generating", progress, total - done):
                    output.append(file, record)
                    failed += record["error"] is not None
    if failed:
        _log.warning("%d of %d rows failed. Their records in %s say why.", failed, total, file.name)
    else:
        _log.info("All %d rows are in %s.", total, file.name)
    return 0


def _records(
    model: Model, rows: Iterable[Row], values: dict[str, Any], batch_size: int
) -> Iterator[dict[str, Any]]:
    started: deque[tuple[Row, Stream | str]] = deque()
    for row in rows:
        try:
            started.append((row, row.error or _start(model, row, values)))
        except ExlkitError as error:
            started.append((row, str(error)))
        if len(started) >= batch_size:
            yield _record(*started.popleft())
    while started:
        yield _record(*started.popleft())


def _start(model: Model, row: Row, values: dict[str, Any]) -> Stream:
    own = {name: value for name, value in row.fields.items() if value is not None}
    for name in () if row.is_typed else own.keys() & _KINDS.keys() - set(_GIVEN_AS_TEXT):
        own[name] = flags.parse_value(name, _KINDS[name], own[name])
    given = [own[name] for name in ("prompt", "messages") if name in own]
    if len(given) != 1:
        raise ExlkitError(f"It should have a prompt or messages, and has {short_repr(list(own))}.")
    replaced = CONSTRAINTS if own.keys() & set(CONSTRAINTS) else ()
    options = {name: values[name] for name in _KINDS if name in values and name not in replaced}
    options |= {name: own[name] for name in _KINDS if name in own}

    (prompt,) = given
    system = own.get("system", values.get("system"))
    listed = [own[name] for name in ("image", "images") if name in own]
    images = [one for value in listed for one in (value if isinstance(value, list) else [value])]
    images = [_beside(values["input"], one) for one in images]
    if "prompt" in own and isinstance(prompt, str):
        if not prompt.strip():
            raise ExlkitError("Its prompt is empty.")
        prompt = prompts.as_prompt(
            model, prompt, {"raw": values.get("raw"), "system": system}, images
        )
    elif images:
        raise ExlkitError("Its image should be a part of one of its messages.")
    elif not isinstance(prompt, list):
        raise ExlkitError(
            f"It holds {short_repr(prompt)} where a prompt or a list of messages belongs."
        )
    elif system is not None and prompt and isinstance(prompt[0], dict):
        has_own = prompt[0].get("role") == "system"
        prompt = prompt if has_own else [{"role": "system", "content": system}, *prompt]
    return model.stream(prompt, **options)


def _beside(source: Path, image: Any) -> Any:
    """A relative path is looked for beside the input first."""
    is_there = isinstance(image, str) and os.path.lexists(source.parent / image)
    return source.parent / image if is_there else image


def _record(row: Row, outcome: Stream | str) -> dict[str, Any]:
    record: dict[str, Any] = {"line": row.line, "text": None, "finish_reason": None, "error": None}
    try:
        if isinstance(outcome, str):
            raise ExlkitError(outcome)
        result = outcome.result
    except ExlkitError as error:
        record["error"] = f"Line {row.line}: {error}"
    else:
        record |= {"text": result.text, "finish_reason": result.finish_reason}
        record |= {
            "prompt_tokens": len(result.prompt_token_ids),
            "generated_tokens": len(result.token_ids),
        }
        if result.logprobs is not None:
            record["logprobs"] = [dataclasses.asdict(one) for one in result.logprobs]
    others = {name: value for name, value in row.fields.items() if name not in _USED}
    if others and not row.error:
        record["fields"] = others
    return record | {"digest": row.digest}
