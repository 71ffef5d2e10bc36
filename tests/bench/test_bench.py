"""That the benchmarks measure what they say. No test here judges a speed."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import CHECKPOINTS, EXL2, EXLKIT, GPTQ, ROOT, read_json, wait_until

import exlkit
from exlkit.backends.cpu.backend import CpuBackend
from exlkit.cli.bench import read_suite
from exlkit.cli.main import main
from kernels_bench import report
from kernels_bench.footprint import measure_footprint
from kernels_bench.plot import draw
from kernels_bench.suite import Case, Suite
from kernels_bench.timed import Timer

GPTQ_3_BITS = CHECKPOINTS / "tiny-llama-gptq3"
# Stands in for llama-bench. It logs its arguments, and reports a rate that shows its flags: flash
# attention doubles decode speed, and halves prompt speed. A quantised cache triples either. One
# that is named "hybrid" has a single fast core, and is five times as fast on that alone.
FAKE_PEER = f"""#!{sys.executable} -IS
import json, sys
is_hybrid = sys.argv[0].endswith("hybrid")
if sys.argv[1] == "--help":
    print("  -t, --threads <n>    (default: %d)" % (1 if is_hybrid else 1024))
    sys.exit(print("  -gp <pp,tg>" if "ik" in sys.argv[0][-8:] else "  -d, --n-depth <n>"))
print(*sys.argv[3:], file=open(sys.argv[0] + ".log", "a"))
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert open(flags["-m"], "rb").read(4) == b"GGUF"
rate = sum(int(flags.get(name, 0)) for name in ("-p", "-n", "-d")) or 1
if flags["-fa"] == "1":
    rate *= 0.5 if int(flags["-p"]) else 2
if flags.get("-ctk") == flags.get("-ctv") == "q8_0":
    rate *= 3
if is_hybrid and flags["-t"] == "1":
    rate *= 5
if "-rtr" in flags:
    print("Repacked 15 tensors")
print(json.dumps([{{"avg_ts": rate, "build_commit": "abc"}}], indent=1))
"""


def fake_peer(path):
    path.write_text(FAKE_PEER)
    path.chmod(0o755)
    return path


def calls_of(peer):
    return peer.with_suffix(".log").read_text().splitlines()


def test_a_whole_run_with_peers_and_a_plot(bench, tmp_path):
    peer = fake_peer(tmp_path / "llama-bench")
    results = bench(
        *("--shape", "tiny", "-p", "8,16", "-n", 4, "-d", "0,70", "--streams", "1,3", "-r", 2),
        *("--llama-bench", peer, "--transformers", "--plot", tmp_path / "curves.png"),
    )
    rows = {row["test"]: row for row in results["rows"]}
    names = ["pp8", "pp16", "tg4", "tg4 x3"]
    assert list(rows) == names + [f"{name} @ d70" for name in names]
    assert results["version"] == 1 and results["versions"]["llama.cpp Q4_0"] == "abc"
    row = rows["tg4 @ d70"]
    assert row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"]))
    assert len(row["peers"]["transformers fp32"]["samples_ts"]) == 2
    assert row["p99_ms"] >= row["p50_ms"] > 0 and row["bandwidth_share"] > 0
    assert results["model"]["peak_memory_bytes"] > results["model"]["weight_bytes"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    # The peer gets its better attention setting, test by test.
    decode, prompt = row["peers"]["llama.cpp Q4_0"], rows["pp8"]["peers"]["llama.cpp Q4_0"]
    assert (decode["median_ts"], decode["settings"]) == (148, "-ngl 0 -fa 1")
    assert (prompt["median_ts"], prompt["settings"]) == (8, "-ngl 0 -fa 0")
    assert decode["ratio"] == pytest.approx(row["median_ts"] / 148)
    assert decode["ratio_min"] == pytest.approx(min(row["samples_ts"]) / 148)
    assert decode["ratio_max"] == pytest.approx(max(row["samples_ts"]) / 148)
    speedups = np.divide(rows["tg4 x3 @ d70"]["samples_ts"], row["samples_ts"])
    assert rows["tg4 x3 @ d70"]["stream_speedup"] == pytest.approx(np.median(speedups))

    lines = list(csv.DictReader(report.render(results, "csv").splitlines()))
    assert [line["test"] for line in lines] == list(rows) and lines[0]["hardware.cpu"]
    assert "| tg4 x3 @ d70 |" in report.render(results, "md")
    table = report.render(results, "table")
    assert f"{row['avg_ts']:.1f} ± " in table and f"exlkit {decode['ratio']:.2f}x" in table
    assert "llama.cpp Q4_0 reads 0.9 MB a token, and exlkit reads 0.9 MB" in table
    assert "llama.cpp Q4_0 ran tg4, tg4 @ d70 with -ngl 0 -fa 1" in table


def test_ik_llama_cpp_with_the_users_flags(bench, error_of, no_footprint, tmp_path):
    peer = fake_peer(tmp_path / "ik-bench")
    arguments = ["-m", GPTQ, "-n", 4, "-d", 70, "-r", 1, "-t", 1, "--llama-bench", peer]
    (row,) = bench(*arguments, "-p", 0, "--llama-bench-flags=-rtr 1 -fa 1")["rows"]
    assert row["peers"]["ik_llama.cpp Q4_0"]["avg_ts"] == 2
    assert calls_of(peer) == ["-p 0 -n 0 -gp 70,4 -t 1 -r 1 -o json -rtr 1 -fa 1 -ngl 0"]
    assert "cannot time a prompt at a depth" in error_of("bench", *arguments, "-p", 8)
    for flags in ("-t 1", "--n_prompt 256"):
        assert "same test" in error_of("bench", *arguments, f"--llama-bench-flags={flags}")


def test_the_peer_may_take_a_quantised_cache_and_fewer_threads(bench, no_footprint, tmp_path):
    peer = fake_peer(tmp_path / "hybrid")
    results = bench(
        *("--shape", "tiny", "--cache-bits", "16,8", "-t", "1,2", "-p", 0, "-n", 4, "-r", 1),
        *("--interleave", "--llama-bench", peer),
    )
    fastest = [row["peers"]["llama.cpp Q4_0"] for row in results["rows"]]
    assert [(entry["median_ts"], entry["settings"]) for entry in fastest] == [
        (40, "-ngl 0 -fa 1"),
        (40, "-ngl 0 -fa 1 -t 1"),
        (120, "-ngl 0 -fa 1 -ctk q8_0 -ctv q8_0"),
        (120, "-ngl 0 -fa 1 -ctk q8_0 -ctv q8_0 -t 1"),
    ]
    last_model = results["rows"][-1]["model"]
    line = f"llama.cpp Q4_0 ran tg4 t2 for {last_model} with {fastest[-1]['settings']}"
    assert line in report.render(results, "table").splitlines()
    # llama-bench would take a second -t as another test.
    assert all(call.split().count("-t") == 1 for call in calls_of(peer))


def test_several_models_caches_and_threads(no_footprint, capsys, tmp_path):
    (tmp_path / "text.txt").write_text("The value of the first argument is returned. " * 4)
    arguments = [
        *("bench", "-m", GPTQ, "-m", GPTQ_3_BITS, "--cache-bits", "16,8", "-t", "1,2"),
        *("-p", 0, "-n", 2, "-r", 1, "--text", tmp_path / "text.txt", "--reference", GPTQ),
        *("--save", tmp_path / "run.json", "--plot", tmp_path / "plot.svg"),
    ]
    assert main(list(map(str, arguments))) == 0
    table, results = capsys.readouterr().out, read_json(tmp_path / "run.json")
    labels = [f"{folder}, {bits}-bit cache" for folder in (GPTQ, GPTQ_3_BITS) for bits in (16, 8)]
    wanted = [(label, threads) for label in labels for threads in (1, 2)]
    assert [(row["model"], row["threads"]) for row in results["rows"]] == wanted
    assert "thread" not in results["backend"] and "cache" not in results["backend"]
    divergences = [model["quality"]["kl_divergence"] for model in results["models"]]
    assert divergences[0] == 0 < divergences[1] < divergences[2]
    plot = (tmp_path / "plot.svg").read_text()
    assert all(label in table and label[-30:] in plot for label in labels)
    assert "KL divergence" in plot and "same top token" in table
    lines = list(csv.DictReader(report.render(results, "csv").splitlines()))
    assert [line["model.label"] for line in lines] == [label for label, _ in wanted]


def test_a_peer_is_drawn_once_unless_its_runs_differ(bench, no_footprint, tmp_path):
    path = tmp_path / "plot.svg"
    results = bench(
        *("--shape", "tiny", "--format", "gptq,exl2", "-p", "4,8", "-n", 0, "-r", 1),
        *("--interleave", "--llama-bench", fake_peer(tmp_path / "llama-bench"), "--plot", path),
    )
    assert path.read_text().count("llama.cpp Q4_0") == 1

    results["rows"][-1]["peers"]["llama.cpp Q4_0"]["avg_ts"] += 1
    draw(results, path)
    assert "tiny-gptq-4bit: llama.cpp Q4_0" in path.read_text()
    assert "tiny-exl2-4bit: llama.cpp Q4_0" in path.read_text()


def test_interleaved_models_share_a_peers_runs_and_kept_weights(bench, no_footprint, tmp_path):
    peer, kept = fake_peer(tmp_path / "llama-bench"), tmp_path / "kept"
    arguments = [
        *("--shape", "tiny", "--format", "gptq,exl2", "-p", 8, "-n", 0, "-r", 2, "--interleave"),
        *("--keep", kept, "--llama-bench", peer, "--llama-bench-flags=-fa 1"),
    ]
    rows = bench(*arguments)["rows"]
    assert [row["model"] for row in rows] == ["tiny-gptq-4bit", "tiny-exl2-4bit"]
    assert len(calls_of(peer)) == 2 and all("llama.cpp Q4_0" in row["peers"] for row in rows)
    written = {path: path.stat().st_mtime_ns for path in kept.rglob("*")}
    bench(*arguments)
    assert {path: path.stat().st_mtime_ns for path in kept.rglob("*")} == written


def test_an_adapter_is_timed_against_none(bench, no_footprint, monkeypatch):
    adapters, forward = set(), CpuBackend.forward

    def recording(self, spans):
        adapters.update(span.adapter for span in spans)
        return forward(self, spans)

    monkeypatch.setattr(CpuBackend, "forward", recording)
    (row,) = bench("-m", GPTQ, "--lora-rank", 16, "-p", 0, "-n", 4, "-r", 2)["rows"]
    assert len(row["peers"]["no adapter"]["samples_ts"]) == 2 and adapters == {None, "default"}


def test_a_mixture_of_experts_counts_only_the_chosen_ones(bench, no_footprint):
    folder = ROOT / "tests/data/families/tiny-qwen3-moe-gptq4"
    results = bench("-m", folder, "-p", 0, "-n", 4, "-r", 1, "--transformers")
    (row,) = results["rows"]
    assert row["weight_bytes"] < 0.8 * results["model"]["file_bytes"]
    read_gb_s = row["avg_ts"] * row["weight_bytes"] / 1e9
    assert row["bandwidth_share"] == pytest.approx(read_gb_s / row["bandwidth_gb_s"])


def test_the_footprints_process_ignores_sources_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "exlkit").mkdir()
    (tmp_path / "exlkit/__init__.py").write_text("raise SystemExit('the extension was not built')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert measure_footprint(GPTQ, {})["weight_bytes"] > 0


@pytest.mark.parametrize(
    ("case", "tokens"),
    [(Case(40, 0), 40), (Case(0, 9), 9), (Case(0, 9, 0, 3), 27), (Case(40, 0, 70), 41)],
)
def test_each_counted_token_is_computed(case, tokens, monkeypatch):
    """With a depth, one more token is computed before the clock starts."""
    computed, forward = [], CpuBackend.forward

    def counting(self, spans):
        computed.extend(token for span in spans for token in span.tokens)
        return forward(self, spans)

    with exlkit.load(GPTQ) as model:
        timer = Timer(model)
        timer.run(case)
        monkeypatch.setattr(CpuBackend, "forward", counting)
        timer.run(case)
    assert len(computed) == tokens


def test_kernel_rows(bench, tmp_path):
    results = bench("--kernels", "--shape", "tiny", "-r", 2, "--plot", tmp_path / "kernels.svg")
    rows = {row["test"]: row for row in results["rows"]}
    assert len(rows) == 6 * 6 + 2 and "attention x1 @ d2048" in rows
    row = rows["matmul 4-bit x1"]  # half a byte and a 128th of a scale for each multiply-add
    assert row["gb_s"] / row["median_gmacs"] == pytest.approx(0.516, rel=0.3)


def test_drafting_is_timed_against_none(bench):
    rows = bench("--drafts", "-m", GPTQ, "-m", EXL2, "-n", 8, "-r", 2)["rows"]
    assert [row["test"] for row in rows] == ["copy and edit", "free prose"] * 2
    assert [row["model"] for row in rows[1:3]] == [str(GPTQ), str(EXL2)]
    assert len(rows[0]["peers"]["no drafting"]["samples_ts"]) == 2


def test_a_random_adapter_is_not_scored(bench, no_footprint):
    run = ["-m", GPTQ, "--text", ROOT / "LICENSE", "--text-tokens", 40, "-p", 4, "-n", 0, "-r", 1]
    assert bench(*run, "--lora-rank", 16)["model"]["quality"] == bench(*run)["model"]["quality"]


def test_a_terminated_run_removes_its_random_weights(tmp_path):
    command = [*EXLKIT, "bench", "--shape", "tiny", "-r", "100000"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        try:
            wait_until(lambda: any(tmp_path.glob("exlkit-bench-*/tiny*")))
        finally:
            process.terminate()
    assert process.returncode == 143 and not any(tmp_path.glob("exlkit-bench-*"))


def test_saving_to_a_pipe_writes_through_it(bench, no_footprint, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        results = bench("-m", GPTQ, "-p", 4, "-n", 0, "-r", 1, "--save", pipe)
        assert json.load(reader) == results and pipe.is_fifo()


def test_flags_that_have_no_effect_are_named():
    assert Suite(model=["a"], reference="b").warnings() == [
        "--reference has no effect without --text."
    ]
    assert Suite(kernels=True, transformers=True, model=["a"]).warnings() == [
        "--transformers has no effect with --kernels.",
        "--model has no effect with --kernels.",
    ]
    assert Suite(drafts=True, n_depth=[0], streams=[1, 4]).warnings() == [
        "--streams has no effect with --drafts."
    ]


def test_lengths_and_load_flags_that_a_mode_ignores_are_named(capsys):
    kernels = ["--kernels", "--shape", "tiny", "--bits", "4", "-n", "8", "--context", "64"]
    drafts = ["--drafts", "-m", str(GPTQ), "-p", "8", "-n", "4", "--context", "512"]
    for flags in (kernels, drafts):
        assert main(["bench", *flags, "-r", "1"]) == 0
    tables, warnings = capsys.readouterr()
    assert re.findall(r"(\S+) has no effect with (\S+)\.", warnings) == [
        ("--n-gen", "--kernels"),
        ("--context", "--kernels"),
        ("--n-prompt", "--drafts"),
    ]
    assert "free prose" in tables and "±" not in tables  # a single run has no deviation


def test_kernels_take_a_width_without_a_shape():
    suite = Suite(kernels=True, bits=[4], group_size=32, format=["exl2"])
    assert suite.warnings() == ["--format has no effect with --kernels."]


def test_the_example_suites_are_valid():
    paths = list((ROOT / "configs/bench").glob("*.toml"))
    assert paths and all(map(read_suite, paths))


def test_a_suites_paths_are_found_beside_it(tmp_path):
    shutil.copytree(GPTQ, tmp_path / "a")
    (tmp_path / "book.txt").touch()
    (tmp_path / "suite.toml").write_text('model = ["a", "OWNER/NAME"]\ntext = "book.txt"')
    assert read_suite(tmp_path / "suite.toml") == {
        "model": [str(tmp_path / "a"), "OWNER/NAME"],
        "text": str(tmp_path / "book.txt"),
    }


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--shape", "tiny", "-m", GPTQ], "not both"),
        (["-m", GPTQ, "--bits", 4], "Add --shape"),
        (["--shape", "tiny", "--bits", 5], "for gptq"),
        (["-m", GPTQ, "-p", 0, "-n", 0], "nothing to measure"),
        (["-m", GPTQ, "-l", 100], "pp512 needs a context"),
        (["-m", GPTQ, "--plot", "curves.txt"], "--plot is"),
        (["-m", GPTQ, "--llama-bench", "absent"], "not a program"),
        (["-m", GPTQ, "--save", "absent/run.json"], "--save is"),
    ],
)
def test_mistakes(arguments, named, error_of, no_footprint):
    assert named in error_of("bench", *arguments)
