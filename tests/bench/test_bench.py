"""That the benchmarks measure what they say. No test here judges a speed."""

import csv
import json
import math
import sys

import numpy as np
import pytest
import reference
import torch
from helpers import EXL2, GPTQ, ROOT, backend_of, random_ids, read_json, relative_error, write_json

import exlkit
from exlkit.backends.cpu.backend import CpuBackend
from exlkit.checkpoint.folder import Checkpoint
from exlkit.checkpoint.formats import exl2
from exlkit.cli.bench import read_suite
from exlkit.cli.main import main
from exlkit.util.files import JsonObject
from kernels_bench import kernels, models, report
from kernels_bench.machine import measure_bandwidth
from kernels_bench.peers.llama_cpp import write_gguf
from kernels_bench.results import add_comparison, read_results, spread
from kernels_bench.shapes import SHAPES
from kernels_bench.suite import Case
from kernels_bench.synthetic import write_random_model
from kernels_bench.timed import Timer

# Stands in for llama-bench, and reports a rate that shows which flags it was given.
FAKE_PEER = f"""#!{sys.executable}
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert open(flags["-m"], "rb").read(4) == b"GGUF"
rate = sum(int(flags[name]) for name in ("-p", "-n", "-d"))
print(json.dumps([{{"avg_ts": rate, "build_commit": "abc"}}]))
"""


@pytest.fixture(autouse=True)
def small_bandwidth_buffer(monkeypatch):
    for module in (models, kernels):
        monkeypatch.setattr(module, "measure_bandwidth", lambda t: measure_bandwidth(t, 1 << 22))


@pytest.fixture
def bench(capsys):
    def run(*arguments):
        assert main(["bench", "-o", "json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_a_whole_run_with_peers_and_a_plot(bench, tmp_path):
    peer = tmp_path / "llama-bench"
    peer.write_text(FAKE_PEER)
    peer.chmod(0o755)
    results = bench(
        *("--shape", "tiny", "-p", "8,16", "-n", 4, "-d", "0,70", "--streams", "1,3", "-r", 2),
        *("--llama-bench", peer, "--transformers", "--plot", tmp_path / "curves.png"),
    )
    rows = {row["test"]: row for row in results["rows"]}
    names = ["pp8", "pp16", "tg4", "tg4 x3"]
    assert list(rows) == names + [f"{name} @ d70" for name in names]
    row = rows["tg4 @ d70"]
    assert results["version"] == 1 and results["versions"]["llama.cpp Q4_0"] == "abc"
    assert row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"]))
    assert row["peers"]["llama.cpp Q4_0"]["ratio"] == pytest.approx(row["median_ts"] / 74)
    assert len(row["peers"]["transformers fp32"]["samples_ts"]) == 2
    assert row["p99_ms"] >= row["p50_ms"] > 0 and row["bandwidth_share"] > 0
    assert results["model"]["peak_memory_bytes"] > results["model"]["weight_bytes"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    lines = list(csv.DictReader(report.render(results, "csv").splitlines()))
    assert [line["test"] for line in lines] == list(rows) and lines[0]["hardware.cpu"]
    assert "| tg4 x3 @ d70 |" in report.render(results, "md")
    assert f"{row['avg_ts']:.1f} ± " in report.render(results, "table")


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


@pytest.mark.parametrize(
    ("kind", "bits"), [("gptq", 3), ("gptq", 8), ("exl2", 4), ("awq", None), ("fp16", None)]
)
def test_random_models_are_sound(kind, bits, tmp_path):
    write_random_model(tmp_path, SHAPES["tiny"], kind, bits)
    ids = random_ids(30)
    wanted = reference.logits(reference.with_decoded_weights(tmp_path), ids)
    with exlkit.load(tmp_path) as model:
        assert relative_error(model.logits(ids), wanted) < 0.015 and not model.info.warnings
    assert 2 < wanted.std() < 4


def test_random_exl2_is_mixed_as_its_converter_mixes(tmp_path):
    config = SHAPES["tiny"] | {"intermediate_size": 2048}
    write_random_model(tmp_path, config, "exl2", 4)
    bits, sizes = exl2.read_groups(
        Checkpoint(tmp_path).weights.tensors, "model.layers.0.mlp.down_proj"
    )
    assert set(bits) == {3, 4, 5, 6} and set(sizes) == {32, 64, 128}
    assert np.average(bits, weights=sizes) == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("bits", exl2.WIDTHS)
def test_every_width_is_held_at_its_own_size(bits, tmp_path):
    write_random_model(tmp_path, SHAPES["tiny"], "exl2", bits, 32)
    on_disk = sum(one.nbytes for one in Checkpoint(tmp_path).weights.linears.values())
    with exlkit.load(tmp_path) as model:
        assert backend_of(model).weight_bytes < 1.2 * on_disk


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q8_0"])
def test_the_peers_file_has_the_shape_and_sane_weights(kind, tmp_path):
    import gguf

    write_gguf(tmp_path / "peer.gguf", Checkpoint(EXL2), kind, 512)
    tensors = {one.name: one for one in gguf.GGUFReader(tmp_path / "peer.gguf").tensors}
    for name, shape in {"blk.1.ffn_down.weight": (256, 448), "output.weight": (503, 256)}.items():
        values = gguf.dequantize(tensors[name].data, tensors[name].tensor_type)
        assert values.shape == shape
        assert values.std() == pytest.approx(0.5 / math.sqrt(shape[1]), rel=0.1)


def test_kernel_rows(bench, tmp_path):
    results = bench("--kernels", "--shape", "tiny", "-r", 2, "--plot", tmp_path / "kernels.svg")
    rows = {row["test"]: row for row in results["rows"]}
    assert len(rows) == 6 * 6 + 2 and "attention x1 @ d2048" in rows
    row = rows["matmul 4-bit x1"]  # half a byte and a 128th of a scale for each multiply-add
    assert row["gb_s"] / row["median_gmacs"] == pytest.approx(0.516, rel=0.3)


def test_drafting_is_timed_against_none(bench):
    rows = bench("--drafts", "-m", GPTQ, "-n", 8, "-r", 2)["rows"]
    assert [row["test"] for row in rows] == ["copy and edit", "free prose"]
    assert len(rows[0]["peers"]["no drafting"]["samples_ts"]) == 2


def test_comparison_tells_change_from_noise():
    def run(*rows):
        return {"rows": [{"test": n, "threads": 2, **spread(s, "ts")} for n, s in rows]}

    old = run(("pp1", [10, 11, 9]), ("pp2", [10, 11, 9]), ("pp3", [10]))
    new = run(("pp1", [11, 12, 10]), ("pp2", [20, 21, 19]), ("pp3", [30]), ("pp4", [1]))
    (note,) = add_comparison(new, JsonObject("old.json", old))
    assert "no pp4" in note and new["rows"][1]["change"] == 1
    assert [row["beyond_noise"] for row in new["rows"][:3]] == [False, True, None]


def test_stored_results_open(bench, tmp_path):
    stored = ROOT / "tests/data/bench-v1.json"
    (row,) = bench("-m", EXL2, "-p", 0, "-n", 4, "-r", 2, "-t", 2, "--compare", stored)["rows"]
    assert row["change"] == pytest.approx(
        row["avg_ts"] / read_json(stored)["rows"][0]["avg_ts"] - 1
    )
    for values, named in [({"version": 2}, "Upgrade"), ({"version": 1, "rows": [3]}, "rows")]:
        write_json(tmp_path / "old.json", values)
        with pytest.raises(exlkit.ExlkitError, match=named):
            read_results(tmp_path / "old.json")


def test_the_example_suites_are_valid():
    paths = list((ROOT / "configs/bench").glob("*.toml"))
    assert paths and all(map(read_suite, paths))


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
    ],
)
def test_mistakes(arguments, named, capsys):
    assert main(["bench", *map(str, arguments)]) == 1
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("folder", [GPTQ, EXL2])
def test_perplexity_against_transformers(folder, tmp_path, capsys):
    text = "The value of the first argument is returned. " * 12
    (tmp_path / "text.txt").write_text(text)
    assert (
        main(["perplexity", str(tmp_path / "text.txt"), "-m", str(folder), "-l", "50", "--json"])
        == 0
    )
    found = json.loads(capsys.readouterr().out)

    tokenizer = reference.transformers.AutoTokenizer.from_pretrained(folder)
    bos, ids = tokenizer.encode(""), tokenizer.encode(text, add_special_tokens=False)
    windows = [bos + ids[i : i + 50 - len(bos)] for i in range(0, len(ids), 50 - len(bos))]
    model, counts = reference.with_decoded_weights(folder), [len(one) - 1 for one in windows]
    losses = [model(x, labels=x).loss.item() for x in (torch.tensor([one]) for one in windows)]
    assert found["tokens"] == sum(counts)
    assert found["perplexity"] == pytest.approx(math.exp(np.average(losses, weights=counts)), 0.01)
