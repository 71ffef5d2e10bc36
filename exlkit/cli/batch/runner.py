"""Runs rows through a model, several at a time, and gives their records in order."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from exlkit.cli.batch.provenance import describe_run
from exlkit.cli.batch.records import Record, error_record, result_record
from exlkit.cli.batch.requests import start_request
from exlkit.cli.batch.rows import Row
from exlkit.generation.stream import Stream
from exlkit.model import Model
from exlkit.util.errors import BackendError, ExlkitError, RequestError


class Runner:
    """`values` holds the command's flags and configs. `folder` is the one that has the input."""

    def __init__(
        self, model: Model, values: Mapping[str, Any], folder: Path, batch_size: int
    ) -> None:
        self._model = model
        self._values = values
        self._folder = folder
        self._batch_size = batch_size
        self._run = describe_run(values)

    def records(self, rows: Iterable[Row]) -> Iterator[Record]:
        """Yield each row's record. Only a RequestError is the row's own, and any other raises."""
        in_progress: deque[tuple[Row, Stream | ExlkitError]] = deque()
        for row in rows:
            in_progress.append((row, self._start(row)))
            if len(in_progress) >= self._batch_size:
                yield self._finish(*in_progress.popleft())
        while in_progress:
            yield self._finish(*in_progress.popleft())

    def _start(self, row: Row) -> Stream | ExlkitError:
        """An error waits its turn, so that the rows before this one are written first."""
        try:
            return start_request(self._model, row, self._values, self._folder)
        except ExlkitError as error:
            return error

    def _finish(self, row: Row, started: Stream | ExlkitError) -> Record:
        try:
            if isinstance(started, ExlkitError):
                raise started
            result = started.result
            if result.finish_reason == "cancelled":
                raise BackendError("The model was closed.")
        except RequestError as error:
            return error_record(row, error, self._run)
        except ExlkitError as error:
            error.args = (
                f"Stopped at line {row.line}: {error}\nThe rows before it are saved, and the same "
                "command goes on from there.",
            )
            raise
        return result_record(row, result, self._run)
