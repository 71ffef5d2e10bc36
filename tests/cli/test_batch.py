import itertools
import json
import math
import shutil
import signal
import subprocess
import time
import tracemalloc

import pytest
from helpers import EXL2, EXLKIT, GPTQ, ROOT

from exlkit.backends.cpu.backend import CpuBackend
from exlkit.cli.batch.input_file import open_input
from exlkit.cli.main import main

FLAGS = ["-m", str(GPTQ), "-n", "6", "--seed", "1", "-q"]
PROMPTS = ["plain", "with, comma; and é", 'two\n"lines"']
CSV = 'id,prompt\n1,plain\n2,"with, comma; and é"\n3,"two\n""lines"""\n'


@pytest.fixture
def batch(tmp_path, capsys):
    def run(name, data, *flags, status=0):
        source, target = tmp_path / name, tmp_path / f"{name}.out"
        source.write_bytes(data if isinstance(data, bytes) else data.encode())
        assert main(["batch", str(source), "-o", str(target), *FLAGS, *map(str, flags)]) == status
        if status:
            return capsys.readouterr().err
        return [json.loads(line) for line in target.read_text().splitlines()]

    return run


def alone(model, prompt, **options):
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return model.generate(chat, **{"max_tokens": 6, "seed": 1} | options).text


def test_json_lines_with_bad_rows_among_them(batch, model):
    chat = [{"role": "system", "content": "S"}, {"role": "user", "content": "c"}]
    rows = [
        {"id": 7, "prompt": "a"},
        "b",
        {"messages": chat},
        {"prompt": "c", "system": "S"},
        {"prompt": "a", "choices": ["x"]},
        {"prompt": "a", "top_p": 3},
        {"promt": "a"},
        {"prompt": "long " * 2000},
        {"prompt": 5},
    ]
    text = "\n".join(map(json.dumps, rows)) + '\n\n{"prompt": \n'
    records = batch("in.jsonl", text.encode() + b'"caf\xe9"\n"b"')
    assert [record["line"] for record in records] == [*range(1, 10), 11, 12, 13]
    good = [alone(model, one) for one in ("a", "b", chat, chat)]
    assert [record["text"] for record in records[:5]] == [*good, "x"]
    assert records[0]["fields"] == {"id": 7} and records[0]["finish_reason"] == "length"
    faults = ["top_p is 3", "promt", "context is 1024", "holds 5", "not valid JSON", "not UTF-8"]
    for record, fault in zip(records[5:-1], faults, strict=True):
        assert record["text"] is None and f"Line {record['line']}: " in record["error"]
        assert fault in record["error"]
    assert records[-1]["text"] == good[1] and records[-1]["error"] is None


@pytest.mark.parametrize(
    "data",
    [
        CSV,
        CSV.encode("utf-8-sig"),
        CSV.replace("\n", "\r\n").encode("utf-16"),
        CSV.replace("id,", "id;").replace("1,", "1;").replace(',"', ';"'),
        CSV.replace("id,", "id\t").replace("1,", "1\t").replace(',"', '\t"'),
        CSV.replace("id,prompt", 'ID, " Prompt "'),
        CSV.replace("\n2", "\n\n,\n2") + ",\n",
        "My prompts, 2026\n\n" + CSV,
        "sep=,\n" + CSV.replace("prompt\n", "prompt,,\n"),
        'prompt\nplain\nwith, comma; and é\n"two\n""lines"""',
    ],
    ids=range(10),
)
def test_csv_as_spreadsheets_save_it(data, batch, model):
    assert [row["text"] for row in batch("in.csv", data)] == [alone(model, one) for one in PROMPTS]


def test_csv_cells_can_set_options_and_bad_rows_are_named(batch, model):
    records = batch("in.csv", 'prompt,max_tokens\na,2\nb,\nc,d,e\nf,"0,5"\n"g"h,\ni,\n')
    assert [record["line"] for record in records] == [2, 3, 4, 5, 6, 7]
    assert [records[i]["text"] for i in (0, 1)] == [
        alone(model, "a", max_tokens=2),
        alone(model, "b"),
    ]
    for record, fault in zip(records[2:], ["no heading", "'0,5'", "quotes", None], strict=True):
        assert record["error"] is None if fault is None else fault in record["error"]


def test_plain_lines_with_one_bos_and_no_padding(batch, exl2_model):
    records = batch("in.txt", "a\r\n\r\n<s>a much longer one\r\n".encode("utf-16"), "-m", EXL2)
    wanted = [
        exl2_model.generate(text, max_tokens=6, seed=1) for text in ("a", "<s>a much longer one")
    ]
    found = [(record["line"], record["text"], record["prompt_tokens"]) for record in records]
    assert found == [
        (n, one.text, len(one.prompt_token_ids)) for n, one in zip((1, 3), wanted, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "data", "flags", "named"),
    [
        ("in.csv", "question\na\n", [], "column named prompt"),
        ("in.csv", "prompt,Prompt\na,b\n", [], "two columns"),
        ("in.json", '[\n"a"\n]', [], "one JSON document"),
        ("in.json", json.dumps([{"prompt": "a"}, {"prompt": "b"}]), [], "one JSON document"),
        ("in.json", '{"prompt":{"0":"a","1":"b"}}', [], "orient='records'"),
        ("in.csv", "prompt,Max Tokens,max_tokens\na,1,2\n", [], "two columns named max_tokens"),
        ("in.tsv", 'id\tprompt\n1\t"a\n2\tb"\n', [], "Lines 2 to 3 may be one row"),
        ("in.xlsx", b"PK\x03\x04", [], "workbook"),
        ("in.txt", "\n\n", [], "no rows"),
        ("in.txt", "a", ["--regex", "("], "regex cannot be enforced"),
    ],
)
def test_a_bad_file_or_flag_is_named(name, data, flags, named, batch):
    assert named in batch(name, data, *flags, status=1)


def test_resuming_after_a_cut_at_any_byte(batch, tmp_path):
    whole = batch("in.txt", "a\nb\nc\n")
    data = (tmp_path / "in.txt.out").read_bytes()
    first = data.index(b"\n")
    for end in (0, 3, first, first + 1, first + 40, len(data) - 1, len(data)):
        (tmp_path / "in.txt.out").write_bytes(data[:end])
        assert batch("in.txt", "a\nb\nc\n") == whole
    assert batch("in.txt", "a\nb\nc\nd\n")[:3] == whole


def test_the_output_of_another_input_is_refused_and_kept(batch, tmp_path):
    batch("in.txt", "a\nb\n")
    target = tmp_path / "in.txt.out"
    before = target.read_bytes()
    for other in ("a\nx\nc\n", "a\n"):
        assert "belongs to another input" in batch("in.txt", other, status=1)
        assert target.read_bytes() == before
    for text in ("my notes", '{"line": 1, "prompt": "a"}', '{"line": 1, "text": "mine"}'):
        target.write_text(text)
        assert "is not the output of a batch" in batch("in.txt", "a\n", status=1)
        assert target.read_text() == text


def test_stored_output_resumes(batch, tmp_path):
    stored = '{"line": 1, "text": "x", "error": null, "digest": "b4199e33255db273"}\n'
    (tmp_path / "in.txt.out").write_text(stored)
    assert [record["line"] for record in batch("in.txt", "a\nb\n")] == [1, 2]


def test_a_real_kill_loses_and_repeats_nothing(batch, tmp_path, model):
    text = "".join(f"row {number}\n" for number in range(1500))
    (source := tmp_path / "in.txt").write_text(text)
    target = tmp_path / "in.txt.out"
    with subprocess.Popen([*EXLKIT, "batch", source, "-o", target, *FLAGS]) as process:
        while process.poll() is None and not (target.exists() and target.stat().st_size > 2000):
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)  # to try a second run while the first holds the file
        assert "Another batch" in batch("in.txt", text, status=1)
        process.kill()
    assert target.read_bytes().count(b"\n") < 1500
    records = batch("in.txt", text)
    assert [record["line"] for record in records] == list(range(1, 1501))
    assert records[-1]["text"] == alone(model, "row 1499")


def test_reading_takes_no_more_memory_for_more_rows(tmp_path):
    peaks = []
    for count in (1000, 8000):
        (tmp_path / "in.csv").write_text("prompt\n" + "a prompt\n" * count)
        tracemalloc.start()
        with open_input(tmp_path / "in.csv", None, None) as source:
            tracemalloc.reset_peak()
            assert sum(1 for _ in source.rows()) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


@pytest.fixture
def on_pass(monkeypatch):
    """Calls a function before each forward pass from a given one on."""
    forward = CpuBackend.forward

    def install(first_pass, action):
        passes = itertools.count(1)

        def hooked(backend, spans):
            if next(passes) >= first_pass:
                action()
            return forward(backend, spans)

        monkeypatch.setattr(CpuBackend, "forward", hooked)

    return install


def fail():
    raise MemoryError("out of memory")


def records_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_failed_backend_stops_the_run_and_its_rows_run_on_resuming(batch, on_pass, tmp_path):
    text = "".join(f"row {number}\n" for number in range(12))
    whole = batch("whole.txt", text)
    on_pass(30, fail)
    assert "out of memory" in batch("in.txt", text, "--batch-size", 2, status=1)
    saved = records_in(tmp_path / "in.txt.out")
    assert 0 < len(saved) < 12 and saved == whole[: len(saved)]
    on_pass(math.inf, fail)
    assert batch("in.txt", text) == whole


def test_retrying_errors_keeps_results_and_survives_a_failure(batch, on_pass, tmp_path):
    rows = ["a", "long " * 30, "b", "longer " * 30, {"prompt": "c", "top_p": 3}]
    first = batch("in.jsonl", "\n".join(map(json.dumps, rows)), "-l", 40)
    assert [bool(record["error"]) for record in first] == [False, True, False, True, True]
    output = tmp_path / "in.jsonl.out"
    output.chmod(0o600)
    output.write_text(output.read_text().replace('"length"', '"kept"'))

    rows[4]["top_p"] = 0.3
    mended = "\n".join(map(json.dumps, rows))
    assert "add --retry-errors" in batch("in.jsonl", mended, status=1)
    before = output.read_bytes()
    retried = tmp_path / "in.jsonl.out.retry-in-progress"
    on_pass(1, lambda: retried.stat().st_size and fail())
    batch("in.jsonl", mended, "--retry-errors", "--batch-size", 1, status=1)
    assert output.read_bytes() == before and records_in(retried)[0]["line"] == 2

    on_pass(math.inf, fail)
    records = batch("in.jsonl", mended + '\n"new"', "--retry-errors")
    wanted = batch("whole.jsonl", mended + '\n"new"')
    wanted[0]["finish_reason"] = wanted[2]["finish_reason"] = "kept"
    assert records == wanted and not retried.exists()
    assert output.stat().st_mode & 0o777 == 0o600


def test_retrying_runs_the_rows_that_the_first_release_swallowed(batch, tmp_path, capsys):
    stored = ROOT / "tests/data/released/batch"
    shutil.copy(stored / "stray-quote.out.jsonl", tmp_path / "in.tsv.out")
    table = (stored / "stray-quote.tsv").read_bytes()
    old = batch("in.tsv", table)
    assert "3 of 5 rows have no record" in capsys.readouterr().err
    records = batch("in.tsv", table, "--retry-errors")
    assert [record["fields"]["id"] for record in records] == list("12345")
    assert [records[0], records[-1]] == [old[0], old[-1]]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--temperature", 0], "temperature was the default and is now 0.0"),
        (["--system", "S" * 500], "system was the default"),
        (["-m", EXL2], "model was"),
        (["--rope-scale", 2], "rope_scale"),
        (["--raw"], "raw"),
    ],
)
def test_resuming_with_other_options_is_refused_unless_allowed(flags, named, batch):
    (first,) = batch("in.txt", "a\n")
    assert first["run"] == {"model": str(GPTQ.resolve()), "max_tokens": 6, "seed": 1}
    assert named in batch("in.txt", "a\nb\n", *flags, status=1)
    records = batch("in.txt", "a\nb\n", *flags, "--allow-changes")
    assert records[0] == first and records[1]["run"] != first["run"]
    assert batch("in.txt", "a\nb\n", *flags) == records


def test_the_same_options_spelt_otherwise_and_other_resources_resume(batch, tmp_path):
    batch("in.txt", "a\n", "--stop", "x", "--logit-bias", "9=-inf")
    (tmp_path / "same.toml").write_text('stop = "x"\nlogit_bias = { 9 = -inf }\nthreads = 1\n')
    assert len(batch("in.txt", "a\nb\n", "--config", tmp_path / "same.toml", "-l", 99)) == 2


def test_an_input_that_changes_during_the_run_does_not_disturb_it(batch, on_pass, tmp_path, capsys):
    on_pass(1, lambda: (tmp_path / "in.txt").write_text("short\n"))
    records = batch("in.txt", ("a" + "\n" * 9000) * 5, "--batch-size", 1)
    assert len(records) == 5 and "changed during the run" in capsys.readouterr().err


def test_the_input_is_never_the_output(tmp_path, capsys):
    source = tmp_path / "in.txt"
    source.write_text("{")
    (tmp_path / "link").hardlink_to(source)
    for output in (source, tmp_path / "link"):
        assert main(["batch", str(source), "-o", str(output), *FLAGS]) == 1
        assert "both the input and the output" in capsys.readouterr().err
    assert source.read_text() == "{"


def test_a_dash_is_no_output_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("a")
    assert main(["batch", "in.txt", "-o", "-", *FLAGS]) == 1
    assert "- is not a plain file" in capsys.readouterr().err and not (tmp_path / "-").exists()


def test_an_escape_in_a_cell_is_warned_of_once(batch, capsys):
    batch("in.csv", "prompt,dry_sequence_breakers\na,\\n\nb,\\n\n")
    assert capsys.readouterr().err.count("holds a backslash") == 1


def test_fields_keep_their_keys_and_near_misses_are_named(batch, capsys):
    row = {"userID": 1, "userid": 2, "Prompt": "a", "score": math.nan, "temprature": 0}
    (record,) = batch("in.jsonl", json.dumps(row))
    assert record["fields"] == {"userID": 1, "userid": 2, "score": None, "temprature": 0}
    assert "Did you mean temperature?" in capsys.readouterr().err
    batch("table.txt", "id\tprompt\n1\ta\n")
    assert "--format csv" in capsys.readouterr().err
