"""Renders results as a table, Markdown, CSV or JSON."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

from kernels_bench.results import model_of, models_of, unit_of

FORMATS = ("table", "md", "csv", "json")

# One row of a table: each cell's text by its column's title.
Cells = dict[str, str]

# For each key that a row may have, the title of its column and the format of its value.
_FIGURES = {
    "gb_s": ("GB/s", "{:.1f}"),
    "bandwidth_share": ("of bandwidth", "{:.0%}"),
    "stream_speedup": ("over 1 stream", "{:.2f}x"),
    "first_server_ratio": ("first server is", "{:.2f}x"),
    "first_token_ms": ("first token ms", "{:.0f}"),
}
_VERDICTS = {True: "beyond noise", False: "within noise", None: "noise unknown"}
_SIZES = {
    "file_bytes": "file",
    "weight_bytes": "read a token",
    "cache_bytes": "cache",
    "peak_memory_bytes": "peak memory",
}
# These columns hold names, which are aligned to the left.
_NAME_COLUMNS = ("model", "server", "test", "format")


def render(results: Mapping[str, Any], format_name: str) -> str:
    """Return a run's results in one of `FORMATS`."""
    if format_name == "json":
        return json.dumps(results, indent=1, default=str)
    if format_name == "csv":
        return _csv(results)
    is_markdown = format_name == "md"
    summary = [f"- {line}" if is_markdown else line for line in _summary(results)]
    sections = ["\n".join(summary)]
    models = models_of(results)
    if len(models) > 1 or any("quality" in model for model in models):
        sections.append(format_table([model_cells(model) for model in models], is_markdown))
    rows = [_row_cells(row) for row in results["rows"]]
    if len({row.get("threads") for row in rows}) == 1:
        for row in rows:
            row.pop("threads", None)
    sections.append(format_table(rows, is_markdown))
    return "\n\n".join(sections)


def format_table(rows: Sequence[Cells], is_markdown: bool = False) -> str:
    """Return rows as aligned text. A row may lack any of the columns."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    titles = [title for title in titles if any(row.get(title) for row in rows)]
    columns = []
    for title in titles:
        cells = [title, *(row.get(title, "") for row in rows)]
        if is_markdown:
            cells = [cell.replace("|", "\\|") for cell in cells]
        width = max(3, *map(len, cells))
        is_name = title in _NAME_COLUMNS
        cells = [cell.ljust(width) if is_name else cell.rjust(width) for cell in cells]
        if is_markdown:
            cells.insert(1, "-" * width if is_name else "-" * (width - 1) + ":")
        columns.append(cells)
    lines = zip(*columns, strict=True)
    if is_markdown:
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def model_cells(model: Mapping[str, Any]) -> Cells:
    """Return a model's size and quality as one row of a table."""
    cells = {
        "model": model["label"],
        "format": model["format"],
        "bits": f"{model['bits_per_weight']:.2f}",
    }
    for key, name in _SIZES.items():
        if model.get(key):
            cells[f"{name} MB"] = _megabytes(model[key])
    if "load_seconds" in model:
        cells["load s"] = f"{model['load_seconds']:.2f}"
    quality = model.get("quality", {})
    if "perplexity" in quality:
        cells["perplexity"] = f"{quality['perplexity']:.3f} ± {quality['standard_error']:.3f}"
    if "kl_divergence" in quality:
        difference = quality["perplexity_difference"]
        cells["difference"] = f"{difference:+.3f} ± {quality['perplexity_difference_error']:.3f}"
        cells["KL"] = f"{quality['kl_divergence']:.4f}"
        cells["KL p99"] = f"{quality['kl_divergence_percentiles']['p99']:.4f}"
        cells["same top token"] = f"{quality['top1_agreement']:.1%}"
    return cells


def describe_scoring(models: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return lines that say what the models' quality was measured on, and how they differ in it."""
    qualities = [model["quality"] for model in models]
    first = qualities[0]
    against = f", against {first['reference']}" if "reference" in first else ""
    if len({(quality["window"], quality["tokens"]) for quality in qualities}) == 1:
        return [f"scored on {first['text']}, in windows of {first['window']} tokens{against}"]
    lines = [f"scored on {first['text']}{against}; these perplexities cannot be compared, as"]
    for model, quality in zip(models, qualities, strict=True):
        lines.append(
            f"  {model['label']} has {quality['tokens']} tokens in windows of {quality['window']}"
        )
    return lines


def _summary(results: Mapping[str, Any]) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [f"{results['hardware']['cpu']}; {results['backend']}; {versions}"]
    models = models_of(results)
    if models and "quality" in models[0]:
        lines += describe_scoring(models)
    elif len(models) == 1:
        lines += _model_summary(models[0])
    rows = results["rows"]
    bandwidths = [row["bandwidth_gb_s"] for row in rows if "bandwidth_gb_s" in row]
    if bandwidths:
        ends = dict.fromkeys(f"{value:.1f}" for value in (min(bandwidths), max(bandwidths)))
        lines.append(f"memory bandwidth {' to '.join(ends)} GB/s")
    return lines + _peer_summary(rows)


def _model_summary(model: Mapping[str, Any]) -> list[str]:
    figures = [f"load {model['load_seconds']:.2f} s"] if "load_seconds" in model else []
    for key, name in _SIZES.items():
        if model.get(key):
            figures.append(f"{name} {_megabytes(model[key])} MB")
    heading = f"{model['name']}: {model['format']}, {model['bits_per_weight']:.2f} bits a weight"
    return [heading, ", ".join(figures)]


def _peer_summary(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return lines that say what each peer reads, and at which settings it ran each test."""
    lines = []
    tests_by_setting: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        for name, peer in row.get("peers", {}).items():
            if peer.get("weight_bytes"):
                lines.append(
                    f"{name} reads {_megabytes(peer['weight_bytes'])} MB a token, and "
                    f"{row.get('model', 'exlkit')} reads {_megabytes(row['weight_bytes'])} MB"
                )
            if peer.get("settings"):
                tests = tests_by_setting.setdefault((name, peer["settings"]), {})
                tests[_name_for_setting(row, rows, name)] = None
    for (name, settings), tests in tests_by_setting.items():
        lines.append(f"{name} ran {', '.join(tests)} with {settings}")
    return list(dict.fromkeys(lines))


def _name_for_setting(row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], peer: str) -> str:
    """Return a row's test, and its threads and model if the peer's setting depends on those."""
    name: str = row["test"]
    alike = [other for other in rows if other["test"] == name and peer in other.get("peers", {})]
    if len({other["peers"][peer].get("settings") for other in alike}) == 1:
        return name
    if len({other["threads"] for other in alike}) > 1:
        name += f" t{row['threads']}"
    return f"{name} for {row['model']}" if "model" in row else name


def _row_cells(row: Mapping[str, Any]) -> Cells:
    unit = unit_of(row)
    rate_title = "tokens/s" if unit == "ts" else "GMAC/s"
    cells = {
        "model": row.get("model", ""),
        "server": row.get("url", ""),
        "test": row["test"],
        "threads": str(row.get("threads", "")),
        f"old {rate_title}": _mean_and_deviation(row["old"], unit) if "old" in row else "",
        rate_title: _mean_and_deviation(row, unit),
        "change": "",
    }
    if "change" in row:
        cells["change"] = f"{row['change']:+.1%}, {_VERDICTS[row['beyond_noise']]}"
    for key, (title, form) in _FIGURES.items():
        cells[title] = _with_range(row, key, form) if key in row else ""
    if "url" in row:
        return cells | _latency_cells(row)
    for key, title in (("p50_ms", "p50 ms"), ("p99_ms", "p99 ms")):
        cells[title] = f"{row[key]:.1f}" if key in row else ""
    for name, peer in row.get("peers", {}).items():
        ratio = _with_range(peer, "ratio", "{:.2f}x")
        text = f"{_mean_and_deviation(peer, 'ts')}, exlkit {ratio}"
        engine, _, type_name = name.partition(" ")
        if "model" in row and engine.endswith("llama.cpp"):
            # Models of different widths have twins of different types, which share a column.
            cells[engine] = f"{type_name} {text}"
        else:
            cells[name] = text
    return cells


def _latency_cells(row: Mapping[str, Any]) -> Cells:
    """Return a server's latencies, and the mean lengths that its requests really had."""
    cells = {}
    for prefix, title in (("first_token_", "first token"), ("", "between tokens")):
        keys = [f"{prefix}p{percent}_ms" for percent in (50, 90, 99)]
        digits = 0 if prefix else 1
        figures = [f"{row[key]:.{digits}f}" for key in keys if key in row]
        cells[f"{title} ms, p50/90/99"] = " / ".join(figures)
    prompt_tokens = f"{row['prompt_tokens']:.0f}" if "prompt_tokens" in row else "?"
    cells["tokens in/out"] = f"{prompt_tokens} / {row['generated_tokens']:.0f}"
    return cells


def _mean_and_deviation(figures: Mapping[str, Any], unit: str) -> str:
    mean = f"{figures[f'avg_{unit}']:.1f}"
    if len(figures[f"samples_{unit}"]) == 1:  # one run says nothing about the spread
        return mean
    return f"{mean} ± {figures[f'stddev_{unit}']:.1f}"


def _with_range(figures: Mapping[str, Any], key: str, form: str) -> str:
    """Return a figure, followed by its lowest and highest values if those differ."""
    text = form.format(figures[key])
    lowest = form.format(figures.get(f"{key}_min", figures[key]))
    highest = form.format(figures.get(f"{key}_max", figures[key]))
    return text if lowest == highest else f"{text} ({lowest[:-1]}-{highest[:-1]})"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.0f}" if size >= 1e7 else f"{size / 1e6:.1f}"


def _csv(results: Mapping[str, Any]) -> str:
    """Return CSV in which each line stands alone, with what it was measured on."""
    run = {key: value for key, value in results.items() if key not in ("rows", "models")}
    own_fields = [_flatten(row) for row in results["rows"]]
    run_fields = [_flatten({**run, "model": model_of(results, row)}) for row in results["rows"]]
    names = dict.fromkeys(name for fields in (*own_fields, *run_fields) for name in fields)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(names), lineterminator="\n")
    writer.writeheader()
    writer.writerows(own | shared for own, shared in zip(own_fields, run_fields, strict=True))
    return text.getvalue().removesuffix("\n")


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, list | tuple):
            flat[prefix + key] = " ".join(map(str, value))
        else:
            flat[prefix + key] = value
    return flat
