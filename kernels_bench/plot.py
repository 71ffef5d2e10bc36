"""Draws results, with one panel for each thing that was varied."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from exlkit.util.errors import ExlkitError
from exlkit.util.extras import import_extra
from kernels_bench.results import models_of, unit_of

_PANELS_A_ROW = 3
_MAX_LABEL = 40


class _Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str


class _Point(NamedTuple):
    x: int
    y: float
    deviation: float


# The points of each curve in a panel, by the curve's label.
Curves = dict[str, list[_Point]]


def check_plot(path: Path) -> None:
    """Raise if no plot could be saved at this path. Call it before a long run."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ExlkitError(f"--plot is {path}, and should be a .png, .svg or .pdf in a folder here.")
    _import_matplotlib()


def draw(results: Mapping[str, Any], path: Path) -> None:
    """Save a plot of a run's speeds, and of its models' quality if that was measured."""
    models = models_of(results)
    subtitle = f"{results['hardware']['cpu']}, {results['backend']}"
    if len(models) == 1:
        model = models[0]
        subtitle = f"{model['name']}, {model['format']} {model['bits_per_weight']} bits\n{subtitle}"
    _save(path, subtitle, [model for model in models if "quality" in model], _panels(results))


def draw_quality(models: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Save a plot of some models' quality against their size."""
    _save(path, f"Scored on {models[0]['quality']['text']}", models, {})


def _import_matplotlib() -> Any:
    return import_extra("matplotlib", "--plot", '".[bench]"')


def _save(
    path: Path, title: str, scored: Sequence[Mapping[str, Any]], panels: Mapping[_Panel, Curves]
) -> None:
    matplotlib = _import_matplotlib()
    figure_class = import_extra("matplotlib.figure", "--plot", '".[bench]"').Figure
    count = len(panels) + 1 if scored else len(panels)
    rows = math.ceil(count / _PANELS_A_ROW)
    columns = math.ceil(count / rows)
    # A model's name may hold dollar signs, which would otherwise be read as mathematics.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = figure_class(figsize=(max(6.4, 4.4 * columns), 3.8 * rows), layout="constrained")
        axes = (figure.add_subplot(rows, columns, index + 1) for index in range(count))
        if scored:
            _draw_quality(next(axes), scored)
        for panel, curves in panels.items():
            _draw_curves(next(axes), panel, curves)
        figure.suptitle(title, fontsize="medium")
        figure.savefig(path, dpi=110)


def _draw_quality(axes: Any, models: Sequence[Mapping[str, Any]]) -> None:
    has_reference = "kl_divergence" in models[0]["quality"]
    key, error_key = ("perplexity", "standard_error")
    if has_reference:
        key, error_key = ("kl_divergence", "kl_divergence_error")
    markers = []
    for model in models:
        quality = model["quality"]
        megabytes = model["file_bytes"] / 1e6
        markers.append(
            axes.errorbar(megabytes, quality[key], quality[error_key], fmt="o", capsize=3)
        )
    if has_reference and all(model["quality"][key] > 0 for model in models):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    y_label = "KL divergence" if has_reference else "perplexity"
    axes.set(title="Quality (lower is better)", xlabel="file size, MB", ylabel=y_label)
    axes.grid(alpha=0.3)
    axes.legend(markers, [_shorten(model["label"]) for model in models], fontsize="small")


def _draw_curves(axes: Any, panel: _Panel, curves: Curves) -> None:
    ticks = sorted({point.x for points in curves.values() for point in points})
    if len(ticks) == 1:
        _draw_bars(axes, panel, {label: points[0] for label, points in curves.items()})
        return
    lines = []
    for points in curves.values():
        xs, ys, deviations = zip(*sorted(points), strict=True)
        places = [ticks.index(x) for x in xs]
        lines.append(axes.errorbar(places, ys, deviations, marker="o", capsize=3))
    axes.set_xticks(range(len(ticks)), map(str, ticks))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    axes.grid(alpha=0.3)
    axes.legend(lines, [_shorten(label) for label in curves], fontsize="small")


def _draw_bars(axes: Any, panel: _Panel, points: Mapping[str, _Point]) -> None:
    """Draw a panel whose points all have the same x."""
    for place, point in enumerate(points.values()):
        axes.barh(place, point.y, xerr=point.deviation, capsize=3)
    axes.set_yticks(range(len(points)), [_shorten(label) for label in points], fontsize="small")
    axes.invert_yaxis()
    x = next(iter(points.values())).x
    axes.set(title=f"{panel.title}, {panel.x_label} {x}", xlabel=panel.y_label)
    axes.grid(alpha=0.3, axis="x")


def _shorten(label: str) -> str:
    """Cut a long label from its start, since the ends of paths are what tell them apart."""
    return label if len(label) <= _MAX_LABEL else "…" + label[1 - _MAX_LABEL :]


def _panels(results: Mapping[str, Any]) -> dict[_Panel, Curves]:
    rows = results["rows"]
    panels: dict[_Panel, Curves] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        unit = unit_of(row)
        for panel, x, details in _placements(row, rows):
            sides = _sides(row, rows, with_peers=panel.x_label != "streams")
            for name, figures in sides.items():
                label = " ".join([name, *details]).strip()
                point = _Point(x, figures[f"avg_{unit}"], figures[f"stddev_{unit}"])
                if point not in panels[panel][label]:  # several rows may share a peer's run
                    panels[panel][label].append(point)
        if "url" in row:
            panel = _Panel("First token, median", "clients", "ms")
            label = " ".join([row["url"], *_varied(row, rows, n_prompt="pp", n_gen="tg")])
            panels[panel][label].append(_Point(row["clients"], row["first_token_p50_ms"], 0))
    # A panel with a single point adds nothing beside one that compares something.
    informative = {
        panel: curves for panel, curves in panels.items() if sum(map(len, curves.values())) > 1
    }
    return informative or panels


def _sides(
    row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], with_peers: bool
) -> dict[str, Mapping[str, Any]]:
    """Return the figures of a row, its old run and its peers, by the names of their curves."""
    name = row.get("model") or row.get("url") or ("exlkit" if unit_of(row) == "ts" else "")
    sides = {f"{name} (old)": row["old"]} if "old" in row else {}
    # A row that the old run lacks still belongs on the new run's curve.
    is_compared = any("old" in other for other in rows)
    sides[f"{name} (new)" if is_compared else name] = row
    if with_peers:
        for peer_name, figures in row.get("peers", {}).items():
            label = peer_name if _is_shared(peer_name, rows) else f"{name}: {peer_name}"
            sides[label] = figures
    return sides


def _is_shared(peer_name: str, rows: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether all the models that were compared with this peer shared its runs."""
    rates = defaultdict(set)
    for row in rows:
        if peer_name in row.get("peers", {}):
            rates[row["test"], row["threads"]].add(row["peers"][peer_name]["avg_ts"])
    return all(len(found) == 1 for found in rates.values())


def _placements(
    row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]
) -> Iterator[tuple[_Panel, int, list[str]]]:
    """Yield each panel that a row belongs in, its x there, and what sets its curve apart."""
    if unit_of(row) == "gmacs":
        kernel, _, rest = row["test"].partition(" x")
        details = [kernel, *_varied(row, rows, threads="t")]
        yield _Panel("Kernels", "rows", "GMAC/s"), int(rest.split()[0]), details
    elif "url" in row:
        details = _varied(row, rows, n_prompt="pp", n_gen="tg")
        yield _Panel("Throughput, in total", "clients", "tokens/s"), row["clients"], details
    elif row["n_prompt"]:
        details = _varied(row, rows, n_depth="@ d", threads="t")
        yield _Panel("Prompt", "prompt length", "tokens/s"), row["n_prompt"], details
    else:
        decode_rows = [other for other in rows if other["n_gen"]]
        if row["streams"] == 1:
            details = _varied(row, decode_rows, n_gen="tg", threads="t")
            yield _Panel("Decode", "depth", "tokens/s"), row["n_depth"], details
        if any(other["streams"] > 1 for other in decode_rows):
            details = _varied(row, decode_rows, n_gen="tg", n_depth="@ d", threads="t")
            yield _Panel("Decode, in total", "streams", "tokens/s"), row["streams"], details


def _varied(
    row: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], **prefixes: str
) -> list[str]:
    """Return a row's value, after its prefix, for each of these keys that differs between rows."""
    return [
        f"{prefix}{row[key]}"
        for key, prefix in prefixes.items()
        if any(other[key] != row[key] for other in rows)
    ]
