"""Decides which rows an output still lacks, and runs them."""

import argparse
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from exlkit.cli import flags, prompts
from exlkit.cli.batch import provenance
from exlkit.cli.batch.input_file import InputFile
from exlkit.cli.batch.output_file import OutputFile, open_output
from exlkit.cli.batch.records import Record
from exlkit.cli.batch.rows import Row
from exlkit.cli.batch.runner import Runner
from exlkit.generation.options import Options
from exlkit.loading.settings import Settings
from exlkit.model import load
from exlkit.util.errors import ExlkitError
from exlkit.util.progress import stderr_is_terminal, tracked

_log = logging.getLogger(__name__)


def retry_path_of(output: Path) -> Path:
    """Return the file in which --retry-errors gathers its records."""
    return output.with_name(output.name + ".retry-in-progress")


class Batch:
    """Brings an output up to date with its input. The model is loaded only if a row needs it.

    `values` holds the flags and configs, and `resources` closes the model when the command ends.
    """

    def __init__(
        self,
        arguments: argparse.Namespace,
        values: dict[str, Any],
        source: InputFile,
        first_release_digests: set[tuple[int, str]],
        resources: ExitStack,
    ) -> None:
        self._arguments = arguments
        self._values = values
        self._source = source
        self._resources = resources
        self._first_release_digests = first_release_digests

    def complete(self, output: OutputFile) -> None:
        """Append the rows after the last record, retry the failed ones if asked, and report."""
        last_line = self._check_resumable(output)
        total = 0
        done = 0
        new_count = 0
        for row, record in self._pairs(output):  # which raises for the output of another input
            total += 1
            if record is not None:
                done += 1
            if row.line > last_line:
                new_count += 1
        if done:
            _log.info("%s already has %d of the %d rows.", output.path, done, total)
        new_rows = (row for row in self._source.rows() if row.line > last_line)
        self._generate(new_rows, new_count, output)
        if self._arguments.retry_errors:
            self._retry(output, last_line)
        self._report(output)

    def _check_resumable(self, output: OutputFile) -> int:
        """Raise if the output was made with other options, and return its last record's line."""
        last_record: Record = {"line": 0}
        for record in output.records():
            last_record = record
        if "run" in last_record and not self._arguments.allow_changes:
            current_run = provenance.describe_run(self._values)
            differences = provenance.differences(last_record["run"], current_run)
            if differences:
                raise ExlkitError(
                    f"{output.path} was made with another model or other options: "
                    f"{'; '.join(differences)}. Choose a new output file, or add --allow-changes "
                    "to keep its records and go on."
                )
        return int(last_record["line"])

    def _retry(self, output: OutputFile, last_line: int) -> None:
        """Run again the rows up to `last_line` that have no result, and put them in their places.

        The new records gather in a file of their own, so a retry that is cut short resumes too.
        """

        def unfinished_rows(after_line: int) -> Iterator[Row]:
            for row, record in self._pairs(output):
                if after_line < row.line <= last_line and (record is None or record.get("error")):
                    yield row

        retry_path = retry_path_of(output.path)
        with open_output(retry_path) as retried:
            last_retried_line = self._check_resumable(retried)
            for _ in self._pairs(retried):
                pass  # it raises if the file is left from another input
            count = sum(1 for _ in unfinished_rows(last_retried_line))
            _log.info("Running %d rows again.", count)
            self._generate(unfinished_rows(last_retried_line), count, retried)
            output.replace(self._merged(output, retried))
        retry_path.unlink()

    def _merged(self, output: OutputFile, retried: OutputFile) -> Iterator[Record]:
        """Yield the output's records, with the retried ones in place of those with no result."""
        new_records = retried.records()
        new_record = next(new_records, None)
        for row, record in self._pairs(output):
            while new_record is not None and new_record["line"] <= row.line:
                has_result = record is not None and not record.get("error")
                is_of_row = (new_record["line"], new_record["digest"]) == (row.line, row.digest)
                if is_of_row and not has_result:
                    record = new_record
                new_record = next(new_records, None)
            if record is not None:
                yield record

    def _generate(self, rows: Iterable[Row], count: int, output: OutputFile) -> None:
        if count:
            show_progress = self._values.get("progress", stderr_is_terminal())
            records = self._runner.records(rows)
            output.append(tracked(records, "Generating", show_progress, count))

    @cached_property
    def _runner(self) -> Runner:
        settings = flags.pick(self._values, Settings)
        model = self._resources.enter_context(load(self._values.get("model"), **settings))
        options = flags.pick(self._values, Options)
        prompts.warn_if_thinking_is_fixed(model, options)
        # A mistake in the flags would otherwise be recorded against every row. These two options
        # can be judged only with a row's own messages and tools.
        options.pop("continue_final_message", None)
        if "tools" not in options:
            options.pop("tool_choice", None)
        prompts.check_options(model, options, self._values)
        return Runner(model, self._values, self._source.path.parent, self._arguments.batch_size)

    def _report(self, output: OutputFile) -> None:
        """Say what the file holds now, by reading it."""
        total = 0
        failed = 0
        missing = 0
        for _, record in self._pairs(output):
            total += 1
            if record is None:
                missing += 1
            elif record.get("error"):
                failed += 1
        if failed:
            _log.warning(
                "%d of %d rows failed. Their records in %s say why, and --retry-errors runs them "
                "again.",
                *(failed, total, output.path),
            )
        if missing:
            _log.warning(
                "%d of %d rows have no record in %s, or one for which an earlier exlkit misread "
                "the row. --retry-errors runs them.",
                *(missing, total, output.path),
            )
        if not failed and not missing:
            _log.info("All %d rows are in %s.", total, output.path)

    def _pairs(self, output: OutputFile) -> Iterator[tuple[Row, Record | None]]:
        return output.paired_with(self._source, self._is_dispensable)

    def _is_dispensable(self, record: Record) -> bool:
        """Return whether a record that matches no row is nonetheless one of this input's."""
        if record.get("error") and self._arguments.retry_errors:
            return True  # the user may have mended the row
        return (record["line"], record["digest"]) in self._first_release_digests
