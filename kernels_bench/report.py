"""Results as a table, Markdown, CSV or JSON."""

import csv
import io
import json
from collections.abc import Mapping
from typing import Any

from kernels_bench.results import unit_of

FORMATS = ("table", "md", "csv", "json")

_COLUMNS = {
    "gb_s": ("GB/s", "{:.1f}"),
    "bandwidth_share": ("of bandwidth", "{:.0%}"),
    "first_token_ms": ("first token ms", "{:.0f}"),
    "p50_ms": ("p50 ms", "{:.1f}"),
    "p99_ms": ("p99 ms", "{:.1f}"),
}
_VERDICTS = {True: "beyond noise", False: "within noise", None: "noise unknown"}


def render(results: Mapping[str, Any], format_name: str) -> str:
    if format_name == "json":
        return json.dumps(results, indent=1, default=str)
    if format_name == "csv":
        return _csv(results)
    rows = [_cells(row) for row in results["rows"]]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    if len({row["threads"] for row in rows}) == 1:
        titles.remove("threads")
    table = [titles, *([row.get(title, "") for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    padded = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in table]
    if format_name == "table":
        return "\n".join([*_summary(results), "", *("  ".join(row).rstrip() for row in padded)])
    padded.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    bullets = [f"- {line}" for line in _summary(results)]
    return "\n".join([*bullets, "", *(f"| {' | '.join(row)} |" for row in padded)])


def _summary(results: Mapping[str, Any]) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [f"{results['hardware']['cpu']}; {results['backend']}; {versions}"]
    if model := results.get("model"):
        sizes = {"file": "file_bytes", "weights": "weight_bytes", "cache": "cache_bytes"}
        sizes["peak memory"] = "peak_memory_bytes"
        listed = [
            f"{name} {model[key] / 1e6:.0f} MB" for name, key in sizes.items() if model.get(key)
        ]
        loading = [f"load {model['load_seconds']:.2f} s"] if "load_seconds" in model else []
        lines += [
            f"{model['name']}: {model['format']}, {model['bits_per_weight']:.2f} bits a weight",
            ", ".join(loading + listed),
        ]
    if rates := [row["bandwidth_gb_s"] for row in results["rows"] if "bandwidth_gb_s" in row]:
        span = dict.fromkeys(f"{rate:.1f}" for rate in (min(rates), max(rates)))
        lines.append(f"memory bandwidth {' to '.join(span)} GB/s")
    return lines


def _cells(row: Mapping[str, Any]) -> dict[str, str]:
    unit = unit_of(row)
    cells = {
        "test": row["test"],
        "threads": str(row["threads"]),
        "tokens/s" if unit == "ts" else "GMAC/s": _with_spread(row, unit),
    }
    cells |= {
        title: form.format(row[k]) if k in row else "" for k, (title, form) in _COLUMNS.items()
    }
    for name, peer in row.get("peers", {}).items():
        cells[name] = f"{_with_spread(peer, 'ts')} (exlkit {peer['ratio']:.2f}x)"
    if "change" in row:
        cells["change"] = f"{row['change']:+.1%}, {_VERDICTS[row['beyond_noise']]}"
    return {title: text for title, text in cells.items() if text}


def _with_spread(row: Mapping[str, Any], unit: str) -> str:
    return f"{row[f'avg_{unit}']:.1f} ± {row[f'stddev_{unit}']:.1f}"


def _csv(results: Mapping[str, Any]) -> str:
    """Each line stands alone, with what it was measured on."""
    shared = _flattened({key: value for key, value in results.items() if key != "rows"})
    rows = [_flattened(row) | shared for row in results["rows"]]
    text = io.StringIO()
    own = dict.fromkeys(key for row in rows for key in row if key not in shared)
    writer = csv.DictWriter(text, [*own, *shared], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().removesuffix("\n")


def _flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            is_list = isinstance(value, list | tuple)
            flat[prefix + key] = " ".join(map(str, value)) if is_list else value
    return flat
