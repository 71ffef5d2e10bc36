import json
import signal
import subprocess
import time
import tracemalloc

import pytest
from helpers import EXL2, EXLKIT, GPTQ

from exlkit.cli.batch.rows import read_rows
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
    target.write_text("my notes")
    assert "belongs to another input" in batch("in.txt", "a\n", status=1)
    assert target.read_text() == "my notes"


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
    for count in (1000, 20_000):
        (tmp_path / "in.csv").write_text("prompt\n" + "a prompt\n" * count)
        tracemalloc.start()
        assert sum(1 for _ in read_rows(tmp_path / "in.csv", "csv")) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]
