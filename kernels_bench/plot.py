"""Draws a run's curves, one panel for each thing that was varied."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from exlkit.util.errors import ExlkitError
from exlkit.util.extras import import_extra
from kernels_bench.results import unit_of

# Title, x label and y label.
Panel = tuple[str, str, str]


def check_plot(path: Path) -> Any:
    """Call it before a long run, too. Returns matplotlib's figure module."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ExlkitError(f"--plot is {path}, and should be a .png, .svg or .pdf in a folder here.")
    return import_extra("matplotlib.figure", "--plot", '".[bench]"')


def draw(results: Mapping[str, Any], path: Path) -> None:
    curves: dict[Panel, dict[str, list[tuple[int, float, float]]]]
    curves = defaultdict(lambda: defaultdict(list))
    for row in results["rows"]:
        unit = unit_of(row)
        for panel, x, variant in _places(row, results["settings"]):
            sides = {"exlkit" if unit == "ts" else "": row, **row.get("peers", {})}
            for name, side in sides.items() if panel[1] != "streams" else [("exlkit", row)]:
                point = x, side[f"avg_{unit}"], side[f"stddev_{unit}"]
                curves[panel][f"{name} {variant}".strip()].append(point)

    # A panel whose lines are all single points adds nothing beside one that has a curve.
    varied = {
        k: lines for k, lines in curves.items() if any(len(one) > 1 for one in lines.values())
    }
    curves = varied or curves
    figure = check_plot(path).Figure(
        figsize=(max(6.4, 4.2 * len(curves)), 3.8), layout="constrained"
    )
    panels = zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True)
    for axes, ((title, x_label, y_label), lines) in panels:
        ticks = sorted({x for points in lines.values() for x, _, _ in points})
        for label, points in lines.items():
            xs, means, deviations = zip(*sorted(points), strict=True)
            places = [ticks.index(x) for x in xs]
            axes.errorbar(places, means, deviations, label=label, marker="o", capsize=3)
        axes.set_xticks(range(len(ticks)), map(str, ticks))
        axes.set(title=title, xlabel=x_label, ylabel=y_label, ylim=(0, axes.get_ylim()[1] * 1.1))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small", loc="best")
    model = results.get("model")
    subject = (
        f"{model['name']}, {model['format']} {model['bits_per_weight']} bits\n" if model else ""
    )
    figure.suptitle(
        f"{subject}{results['hardware']['cpu']}, {results['backend']}", fontsize="medium"
    )
    figure.savefig(path, dpi=110)


def _places(
    row: Mapping[str, Any], settings: Mapping[str, Any]
) -> Iterator[tuple[Panel, int, str]]:
    """The panels that a row belongs in, with its x there and what sets its curve apart."""
    threads = f" t{row['threads']}" if len(settings["threads"] or ()) > 1 else ""
    if unit_of(row) == "gmacs":
        name, _, rest = row["test"].partition(" x")
        yield ("Kernels", "rows", "GMAC/s"), int(rest.split()[0]), name + threads
        return
    depth = f"@ d{row['n_depth']}" if row["n_depth"] else ""
    if row["n_prompt"]:
        yield ("Prompt", "prompt length", "tokens/s"), row["n_prompt"], depth + threads
        return
    length = f"tg{row['n_gen']}" if len(settings["n_gen"]) > 1 else ""
    if row["streams"] == 1:
        yield ("Decode", "depth", "tokens/s"), row["n_depth"], length + threads
    if max(settings["streams"]) > 1:
        yield ("Decode, in total", "streams", "tokens/s"), row["streams"], length + depth + threads
