"""Comparing runs, and opening those that the first release stored."""

import math
import re

import pytest
from helpers import EXL2, ROOT, read_json, write_json

from exlkit.cli.bench import read_suite
from exlkit.cli.main import main
from kernels_bench import report
from kernels_bench.comparison import add_comparison, welch_p_value
from kernels_bench.plot import draw
from kernels_bench.results import read_results, summarize
from kernels_bench.suite import Suite

RELEASED = ROOT / "tests/data/released/bench"


def results_of(*rows):
    return {
        "rows": [{"test": test, "threads": 2, **summarize(rates, "ts")} for test, rates in rows]
    }


def test_comparison_tells_change_from_noise():
    old = results_of(("pp1", [10, 11, 9]), ("pp2", [10, 11, 9]), ("pp3", [10]))
    new = results_of(("pp1", [11, 12, 10]), ("pp2", [20, 21, 19]), ("pp3", [30]), ("pp4", [1]))
    (note,) = add_comparison(new, old, "old.json")
    assert "no pp4" in note and new["rows"][1]["change"] == 1
    assert [row["beyond_noise"] for row in new["rows"][:3]] == [False, True, None]


def test_two_runs_against_three_can_be_beyond_the_noise():
    """These are 44.1 ± 3.8 and 79.6 ± 5.6."""
    new = results_of(("tg", [74.0, 79.6, 85.2]))
    add_comparison(new, results_of(("tg", [41.41, 46.79])), "old.json")
    assert new["rows"][0]["beyond_noise"] is True


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042)])
def test_the_p_value_is_that_of_students_table(freedom, t):
    """Against a constant, Welch's test has n - 1 degrees of freedom."""
    samples = list(range(freedom + 1))
    error = summarize(samples, "ts")["stddev_ts"] / math.sqrt(len(samples))
    constant = [freedom / 2 + t * error] * 2
    assert welch_p_value(samples, constant) == pytest.approx(0.05, abs=2e-4)


def test_equal_spreads_add_their_degrees_of_freedom():
    shift = 2.776 * math.sqrt(2 / 3)
    assert welch_p_value([0, 1, 2], [shift, shift + 1, shift + 2]) == pytest.approx(0.05, abs=2e-4)
    assert (welch_p_value([1, 1], [1, 1]), welch_p_value([1, 1], [2, 2])) == (1, 0)


def test_each_model_is_compared_with_itself():
    def two_models(*rates_by_name):
        results = results_of(*(("tg", rates) for _, rates in rates_by_name))
        results["models"] = [{"name": name, "label": name} for name, _ in rates_by_name]
        for row, (name, _) in zip(results["rows"], rates_by_name, strict=True):
            row["model"] = name
        return results

    new = two_models(("b/", [30]), ("./a", [20]), ("c", [5]))
    notes = add_comparison(new, two_models(("a", [10]), ("b", [10])), "old.json")
    assert [row.get("change") for row in new["rows"]] == [2, 1, None]
    assert notes == ["old.json has no tg at 2 threads for c."]


def test_another_server_or_adapter_is_named():
    old, new = results_of(("tg", [10])), results_of(("tg", [20]))
    old["rows"][0] |= {"url": "A", "served_model": "small"}
    new["rows"][0] |= {"url": "B", "served_model": "small"}
    new["settings"] = {"lora_rank": 16}
    assert add_comparison(new, old, "old.json") == [
        "old.json has url A, and the new run has B.",
        "old.json has lora_rank None, and the new run has 16.",
    ]


def test_two_files_are_compared_and_drawn_with_no_model(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("exlkit.load", None)
    faster = read_json(RELEASED / "model.json")
    old_rate = faster["rows"][0]["avg_ts"]
    for row in faster["rows"]:
        row["samples_ts"] = [2 * rate for rate in row["samples_ts"]]
    write_json(tmp_path / "new.json", faster)
    files = [str(RELEASED / "model.json"), str(tmp_path / "new.json")]
    assert main(["bench", "--compare", *files, "--plot", str(tmp_path / "both.svg")]) == 0
    table, plot = capsys.readouterr().out, (tmp_path / "both.svg").read_text()
    assert f"{old_rate:.1f} ± " in table and f"{2 * old_rate:.1f} ± " in table
    assert "+100.0%" in table and "exlkit (old)" in plot and "exlkit (new)" in plot


@pytest.mark.parametrize("name", ["first", "model", "kernels", "drafts"])
def test_results_of_the_first_release_open_whole(name, bench):
    path = RELEASED / f"{name}.json"
    stored, opened = read_json(path), bench("--compare", path, path)
    for stored_row, row in zip(stored.pop("rows"), opened["rows"], strict=True):
        assert stored_row.items() <= row.items() and row["change"] == 0
    assert stored.items() <= opened.items()
    for format_name in report.FORMATS:
        assert opened["rows"][-1]["test"] in report.render(opened, format_name)


def test_a_new_run_keeps_the_first_releases_keys(bench):
    stored = read_json(RELEASED / "model.json")
    results = bench(
        "-m", EXL2, "-p", 0, "-n", 4, "-r", 2, "-t", 1, "--compare", RELEASED / "model.json"
    )
    (row,) = results["rows"]
    (old_row,) = [old_row for old_row in stored["rows"] if old_row["test"] == "tg4"]
    assert row["change"] == pytest.approx(row["avg_ts"] / old_row["avg_ts"] - 1)
    assert old_row.keys() <= row.keys() and results["settings"]["model"] == str(EXL2)
    for section in ("model", "settings", "hardware"):
        assert stored[section].keys() <= results[section].keys()


def test_a_suite_of_the_first_release_keeps_its_meaning():
    values = read_suite(RELEASED / "suite.toml")
    assert values.pop("context") == 512
    suite = Suite(**values)
    assert (suite.model, suite.threads, suite.cache_bits) == (("OWNER/NAME",), (2,), (8,))
    assert [case.name for case in suite.cases()] == ["pp8", "pp16", "tg4", "tg4 x2"]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"version": 2}, "Upgrade"),
        ({"rows": [3]}, "rows is"),
        ({"rows": [{"test": "tg4", "samples_ts": [0]}]}, "rows is"),
        ({"model": 3}, "model is"),
        ({"hardware": {}}, "is not as"),
    ],
)
def test_damaged_results(changes, named, tmp_path, error_of):
    write_json(tmp_path / "new.json", read_json(RELEASED / "model.json") | changes)
    assert named in error_of("bench", "--compare", RELEASED / "model.json", tmp_path / "new.json")


def test_a_row_that_is_only_in_the_new_run_stays_on_its_curve(tmp_path):
    results = read_results(RELEASED / "model.json")
    add_comparison(results, results | {"rows": results["rows"][1:]}, "old.json")
    draw(results, tmp_path / "both.svg")
    labels = re.findall(r"<!-- (exlkit.*) -->", (tmp_path / "both.svg").read_text())
    assert labels and all("(old)" in label or "(new)" in label for label in labels)


def test_two_files_take_no_flags_of_a_run(error_of):
    path = RELEASED / "model.json"
    assert read_results(path)["version"] == 1
    assert "--model has no effect" in error_of("bench", "--compare", path, path, "-m", EXL2)
