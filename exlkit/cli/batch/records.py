"""Builds the JSON record that a batch writes for each row."""

import dataclasses
import json
from typing import Any

from exlkit.cli.batch.rows import Row
from exlkit.generation.results import Result

Record = dict[str, Any]


def result_record(row: Row, result: Result, run: dict[str, Any]) -> Record:
    record: Record = {
        "line": row.line,
        "text": result.text,
        "finish_reason": result.finish_reason,
        "error": None,
        "content": result.content,
        "reasoning": result.reasoning,
        "tool_calls": [dataclasses.asdict(call) for call in result.tool_calls],
        "prompt_tokens": len(result.prompt_token_ids),
        "generated_tokens": len(result.token_ids),
    }
    if result.logprobs is not None:
        record["logprobs"] = [dataclasses.asdict(logprob) for logprob in result.logprobs]
    return record | _origin(row, run)


def error_record(row: Row, error: Exception, run: dict[str, Any]) -> Record:
    message = f"Line {row.line}: {error}"
    record = {"line": row.line, "text": None, "finish_reason": None, "error": message}
    return record | _origin(row, run)


def _origin(row: Row, run: dict[str, Any]) -> Record:
    """Return the keys that say which row and which run a record belongs to."""
    origin: Record = {}
    if row.other_fields and row.error is None:
        # Python reads and writes NaN and Infinity, which are not JSON and which others refuse.
        text = json.dumps(row.other_fields)
        origin["fields"] = json.loads(text, parse_constant=_in_place_of_constant)
    return origin | {"digest": row.digest, "run": run}


def _in_place_of_constant(constant: str) -> str | None:
    return None if constant == "NaN" else constant
