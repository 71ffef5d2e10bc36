"""The stored form of a run, and the statistics in it. docs/benchmarks.md lists its keys."""

import statistics
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from exlkit.util.errors import ExlkitError
from exlkit.util.files import JsonObject, is_positive
from kernels_bench.machine import describe_hardware, describe_versions

# Keys may be added within a version. None is ever removed or given another meaning.
VERSION = 1


def new_results(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return results that have no rows yet, for a run that starts now on this machine."""
    return {
        "version": VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "hardware": describe_hardware(),
        "versions": describe_versions("exlkit", "numpy"),
        "settings": dict(settings),
        "rows": [],
    }


def note_backend(results: dict[str, Any], description: str) -> None:
    """Record a model's backend, such as "cpu (avx2, 2 threads)".

    Where a run has several, only the notes in brackets that hold for all of them are kept.
    """
    earlier = results.setdefault("backend", description)
    if earlier != description:
        name = earlier.partition(" (")[0]
        notes = [note for note in _notes_in(earlier) if note in _notes_in(description)]
        results["backend"] = f"{name} ({', '.join(notes)})" if notes else name


def _notes_in(description: str) -> list[str]:
    notes = description.partition(" (")[2].removesuffix(")")
    return notes.split(", ") if notes else []


def summarize(samples: Sequence[float], unit: str) -> dict[str, Any]:
    """Return the samples with their mean, deviation and median, under llama-bench's keys."""
    return {
        f"avg_{unit}": statistics.fmean(samples),
        f"stddev_{unit}": statistics.stdev(samples) if len(samples) > 1 else 0.0,
        f"median_{unit}": statistics.median(samples),
        f"samples_{unit}": list(samples),
    }


def paired_ratio(
    numerators: Sequence[float], denominators: Sequence[float], key: str = "ratio"
) -> dict[str, float]:
    """Return the median, the lowest and the highest ratio of runs that were made in pairs."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return {key: statistics.median(ratios), f"{key}_min": min(ratios), f"{key}_max": max(ratios)}


def percentiles_ms(
    seconds: Sequence[float], percents: Sequence[int], prefix: str = ""
) -> dict[str, float]:
    """Return percentiles of some durations under keys such as p50_ms, if there are any."""
    if not seconds:
        return {}
    return {
        f"{prefix}p{percent}_ms": 1000 * float(np.percentile(seconds, percent))
        for percent in percents
    }


def unit_of(row: Mapping[str, Any]) -> str:
    """Return the suffix of a row's rates: "gmacs" for a kernel, and "ts" for tokens a second."""
    return "gmacs" if "samples_gmacs" in row else "ts"


def models_of(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the description of each model that a run loaded."""
    if "models" in results:
        return list(results["models"])
    return [results["model"]] if results.get("model") else []


def model_of(results: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the description of a row's model, which is empty if the run loaded none."""
    for model in models_of(results):
        if "model" not in row or model.get("label") == row["model"]:
            return model
    return {}


def read_results(path: Path) -> dict[str, Any]:
    """Read the results that this or any earlier version of exlkit saved."""
    file = JsonObject.read(path)
    if file.get_int("version") > VERSION:
        raise ExlkitError(
            f"{path} has version {file.get('version')}, and this exlkit reads up to {VERSION}. "
            "Upgrade exlkit."
        )
    rows = file.get_list("rows")
    if not rows or not all(map(_is_row, rows)):
        raise file.invalid("rows", "the rows that `exlkit bench -o json` writes")
    if not all(isinstance(model, dict) for model in file.get_list("models")):
        raise file.invalid("models", "a list of objects")
    results = dict(file.values)
    for key in ("hardware", "versions", "settings", "model"):
        results[key] = dict(file.get_object(key).values)
    for row in rows:
        unit = unit_of(row)
        row |= summarize(row[f"samples_{unit}"], unit)
    return results


def _is_row(row: Any) -> bool:
    if not isinstance(row, dict) or not isinstance(row.get("test"), str):
        return False
    samples = row.get(f"samples_{unit_of(row)}")
    return isinstance(samples, list) and len(samples) > 0 and all(map(is_positive, samples))
