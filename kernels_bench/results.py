"""The stored form of a run, and comparison with an earlier one. docs/benchmarks.md has its keys."""

import math
import statistics
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from exlkit.util.errors import ExlkitError
from exlkit.util.files import JsonObject, is_positive
from kernels_bench.machine import describe_hardware, describe_versions

VERSION = 1

# Student's t at 95%, two-sided, for 1, 2, ... degrees of freedom. The last serves for all beyond.
_T_VALUES = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


def new_results(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": describe_hardware(),
        "versions": describe_versions("exlkit", "numpy"),
        "settings": dict(settings),
        "rows": [],
    }


def spread(samples: Sequence[float], unit: str) -> dict[str, Any]:
    return {
        f"avg_{unit}": statistics.fmean(samples),
        f"stddev_{unit}": statistics.stdev(samples) if len(samples) > 1 else 0.0,
        f"median_{unit}": statistics.median(samples),
        f"samples_{unit}": list(samples),
    }


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Of runs that were made in pairs."""
    return statistics.median(one / other for one, other in zip(ours, theirs, strict=True))


def unit_of(row: Mapping[str, Any]) -> str:
    return "gmacs" if "samples_gmacs" in row else "ts"


def read_results(path: Path) -> JsonObject:
    file = JsonObject.read(path)
    if file.get_int("version") > VERSION:
        raise ExlkitError(
            f"{path} has version {file.get('version')}, and this exlkit reads up to {VERSION}. "
            "Upgrade exlkit."
        )
    for row in file.get_list("rows") or [None]:
        samples = row.get(f"samples_{unit_of(row)}") if isinstance(row, dict) else None
        if not (isinstance(samples, list) and samples and all(map(is_positive, samples))):
            raise file.invalid("rows", "the rows that `exlkit bench -o json` writes")
    return file


def add_comparison(results: dict[str, Any], old: JsonObject) -> list[str]:
    """Gives each row that the old run has too a `change`, and returns what else differs."""
    earlier = {(row.get("test"), row.get("threads")): row for row in old.get_list("rows")}
    notes = []
    for row in results["rows"]:
        key = f"samples_{unit_of(row)}"
        if before := earlier.get((row["test"], row["threads"]), {}).get(key):
            row["change"] = statistics.fmean(row[key]) / statistics.fmean(before) - 1
            row["beyond_noise"] = _differ(row[key], before)
        else:
            notes.append(f"{old.source} has no {row['test']} at {row['threads']} threads.")
    for section, key in (("hardware", "cpu"), ("model", "name"), ("model", "bits_per_weight")):
        then, now = old.get_object(section).get(key), results.get(section, {}).get(key)
        if then != now:
            notes.append(f"{old.source} has {section} {key} {then}, and this run has {now}.")
    return notes


def _differ(first: Sequence[float], second: Sequence[float]) -> bool | None:
    """Welch's test, with the smaller sample's degrees of freedom. One run shows no noise."""
    freedom = min(len(first), len(second), len(_T_VALUES) + 1) - 1
    if freedom < 1:
        return None
    error = math.sqrt(sum(statistics.variance(one) / len(one) for one in (first, second)))
    return abs(statistics.fmean(first) - statistics.fmean(second)) > _T_VALUES[freedom - 1] * error
