"""The requests that batch files give, as people and programs write them."""

import csv
import io
import json
import math
import random
from types import SimpleNamespace

import pytest

from exlkit import ExlkitError, Options, RequestError
from exlkit.cli.batch.input_file import open_input
from exlkit.cli.batch.requests import start_request
from exlkit.cli.option_values import read_option

SCHEMA = {"type": "object", "additionalProperties": False}
# Stands in for a model with no template, and hands back what it is asked.
ECHO = SimpleNamespace(
    info=SimpleNamespace(chat_template=None),
    stream=lambda prompt, **options: (prompt, Options(**options)),
)


@pytest.fixture
def requests_of(tmp_path):
    def read(name, data, quotes=None, **defaults):
        path = tmp_path / name
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        requests = []
        with open_input(path, None, quotes) as source:
            for row in source.rows():
                try:
                    requests.append(start_request(ECHO, row, defaults, tmp_path))
                except RequestError as error:
                    requests.append(str(error))
        return requests

    return read


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("max_tokens", "12.0", 12),
        ("max_tokens", 12.0, 12),
        ("max_tokens", " 12,0 ", 12),
        ("max_tokens", "1E+03", 1000),
        ("max_tokens", "1,024", 1024),
        ("max_tokens", "1\xa0000", 1000),
        ("max_tokens", math.nan, None),
        ("max_tokens", "<NA>", None),
        ("seed", "9223372036854775807", 2**63 - 1),
        ("temperature", "0,5", 0.5),
        ("temperature", "0,125", 0.125),
        ("temperature", "1.125", 1.125),
        ("top_p", "90%", 0.9),
        ("ignore_eos", "TRUE", True),
        ("ignore_eos", 0.0, False),
        ("stop", "['a', '\\n']", ("a", "\n")),
        ("stop", '["a", 2]', ("a", 2)),
        ("stop", "[INST]", ("[INST]",)),
        ("stop", "2", ("2",)),
        ("stop", "()", ("()",)),
        ("stop", 2.0, (2,)),
        ("choices", "NaN", None),
        ("stop", "None", ("None",)),
        ("regex", "[1]", "[1]"),
        ("regex", """["'].*["']""", """["'].*["']"""),
        ("choices", "('yes', 'no')", ("yes", "no")),
        ("logit_bias", "{9: -5}", {9: -5}),
        ("logit_bias", "9=-inf", {9: -math.inf}),
        ("schema", repr(SCHEMA), SCHEMA),
        ("schema", json.dumps(SCHEMA), SCHEMA),
        ("grammar", __file__, __file__),  # a row cannot make exlkit read a file
    ],
)
def test_values_as_they_are_written(name, written, value):
    assert read_option(name, written) == value


@pytest.mark.parametrize(
    ("name", "written", "named"),
    [
        ("max_tokens", "12.5", "whole number"),
        ("max_tokens", True, "whole number"),
        ("max_tokens", "1,000", "thousands"),
        ("max_tokens", "1.000", "thousands"),
        ("max_tokens", "1e999999999", "whole number"),
        ("repetition_penalty", "1,100", "thousands"),
        ("seed", "1.23457E+11", "lost its last digits"),
        ("seed", 2.0**60, "lost its last digits"),
        ("top_p", "#N/A", "a number from 0 to 1"),
        ("ignore_eos", "2", "true or false"),
        ("choices", "yes, no", "one choice or several"),
        ("choices", "['yes' 'no']", "no commas"),
        ("stop", "[\u201c.\u201d, \u201c,\u201d]", "straight quotes"),
        ("stop", '["."; ","]', "looks like a list"),
        ("banned_strings", '[".", ","]]', "looks like a list"),
        ("schema", __file__, "JSON Schema"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_wrong_or_ambiguous_value_is_named(name, written, named):
    with pytest.raises(RequestError, match=f"^{name} is .*{named}"):
        read_option(name, written)


def test_headings_and_numbers_of_a_european_spreadsheet(requests_of):
    table = "Prompt;Max Tokens;top-p;repetitionPenalty\r\n    indented;12;0,5;1,100\r\n"
    options = Options(max_tokens=12, top_p=0.5, repetition_penalty=1.1)
    assert requests_of("in.csv", table) == [("    indented", options)]


def test_a_typed_table_may_have_a_space_after_each_comma(requests_of):
    requests = requests_of("in.csv", 'id, prompt\n1, a\n2, "b, c"\n')
    assert [prompt for prompt, _ in requests] == ["a", "b, c"]


def test_a_space_before_a_quoted_cell_is_no_part_of_it(requests_of):
    table = 'id,prompt\n1, "a"\n2, "b, c\nd"\n3,"  ""e"""\n4,  f\n'
    prompts = [prompt for prompt, _ in requests_of("in.csv", table)]
    assert prompts == ["a", "b, c\nd", '  "e"', "  f"]


def test_pandas_index_may_stand_beside_a_column_named_index(requests_of):
    assert requests_of("in.csv", ",index,prompt\n0,7,a\n") == [("a", Options())]


def test_text_above_the_header_is_passed_over_with_a_warning(requests_of, caplog):
    assert requests_of("in.csv", ",\n\nid,prompt\n1,a\n") == [("a", Options())]
    assert not caplog.messages
    requests_of("in.csv", "question,kind\nWrite a poem,prompt\nName a river,quiz\n")
    (warning,) = caplog.messages
    assert warning.startswith("Line 2 of") and "is taken as the header" in warning


def test_a_stray_quote_spoils_no_other_row(requests_of):
    prompts = ['"open', "plain", '"Hi," she said', 'a 5" nail', '"never closed', "last"]
    table = "id\tprompt\n" + "".join(f"{n}\t{prompt}\n" for n, prompt in enumerate(prompts))
    assert [prompt for prompt, _ in requests_of("in.tsv", table)] == prompts
    first, *rest = requests_of("in.csv", 'id,prompt\n1,"open\n2,b\n3,"c"\n')
    assert "quotes are unbalanced" in first and [prompt for prompt, _ in rest] == ["b", "c"]


def test_quotes_that_make_sense_both_ways_follow_the_flag(requests_of):
    table = 'id\tprompt\n1\t"a\n2\tb"\n'
    assert [prompt for prompt, _ in requests_of("in.tsv", table, True)] == ["a\n2\tb"]
    assert [prompt for prompt, _ in requests_of("in.tsv", table, False)] == ['"a', 'b"']
    code = 'id\tprompt\n1\t"def f():\n\treturn 1"\n'
    assert [prompt for prompt, _ in requests_of("in.tsv", code)] == ["def f():\n\treturn 1"]


def test_a_json_string_is_never_taken_for_a_list(requests_of):
    row = {"prompt": "a", "stop": "[1]", "choices": "yes, please"}
    options = Options(stop="[1]", choices=["yes, please"])
    assert requests_of("in.jsonl", json.dumps(row)) == [("a", options)]


def test_chats_in_a_cell_and_keys_that_clash(requests_of):
    chat = [{"role": "user", "content": "It's"}]
    assert requests_of("in.csv", f"id\tmessages\n1\t{chat!r}\n") == [(chat, Options())]
    rows = '{"prompt": "a", "Prompt": "b"}\n{"prompt": "a", "id": 1, "id": 2}'
    assert ["two keys" in error for error in requests_of("in.jsonl", rows)] == [True, True]


@pytest.mark.parametrize("missing", ["NA", "NaN", "<NA>"])
def test_a_missing_value_sets_no_part_of_a_prompt(missing, requests_of):
    system, user = {"role": "system", "content": "S"}, {"role": "user", "content": "a"}
    rows = [
        ["prompt", "messages", "system", "image"],
        ["a", missing, missing, missing],
        [missing, repr([user]), missing, missing],
        [missing, "", "", ""],
    ]
    table = "\n".join("\t".join(row) for row in rows)
    chats = [chat for chat, _ in requests_of("in.tsv", table, system="S")]
    assert chats == [[system, user], [system, user], [system, user | {"content": missing}]]


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_chat_keeps_its_own_system_message(role, requests_of, caplog):
    chat = [{"role": role, "content": "own"}, {"role": "user", "content": "a"}]
    rows = f"{json.dumps(chat)}\n{json.dumps({'messages': chat, 'system': 'field'})}"
    assert requests_of("in.jsonl", rows, system="flag") == [(chat, Options())] * 2
    assert caplog.messages == ["Line 2 has its own system message, so its system field is unused."]


PIECES = [*"aé你1 ,;\t|\"'\n\\\u2028", "  ", "NaN"]
OPTION_CHOICES = {
    "max_tokens": [1, 12, 1000],
    "seed": [0, -5, 2**40],
    "temperature": [0.0, 0.5, 1.25],
    "top_p": [1e-05, 1.0],
    "ignore_eos": [True, False],
    "stop": ["\n", "a, b", ["x", '"', 2]],
    "logit_bias": [{9: -1.5}],
    "schema": [SCHEMA],
}


def random_rows(rng):
    rows = []
    for _ in range(rng.randint(2, 6)):
        pieces = [*rng.choices(PIECES, k=rng.randint(0, 8)), "x"]
        rng.shuffle(pieces)
        names = rng.sample(sorted(OPTION_CHOICES), 3)
        options = {name: rng.choice(OPTION_CHOICES[name]) for name in names}
        rows.append(("".join(pieces), options))
    return rows


def written_file(rng, rows):
    """Write the rows in one of the ways that Python, pandas and spreadsheets do."""
    spell = rng.choice([str, str.upper, lambda name: name.replace("_", " ").title()])
    names = ["prompt", *OPTION_CHOICES]
    rng.shuffle(names)
    whole_as_float = rng.random() < 0.5
    table = []
    for prompt, options in rows:
        values = [({"prompt": prompt} | options).get(name) for name in names]
        table.append([float(x) if type(x) is int and whole_as_float else x for x in values])
    headings = [spell(name) for name in names]
    newline = rng.choice(["\n", "\r\n"])
    text = io.StringIO()
    if rng.random() < 0.3:
        name = "in.jsonl"
        blank = rng.choice([None, math.nan, ""])
        for values in table:
            row = {key: blank if x is None else x for key, x in zip(headings, values, strict=True)}
            text.write(json.dumps(row, ensure_ascii=rng.random() < 0.5) + newline)
    else:
        name = "in.csv"
        delimiter = rng.choice(",;\t|")
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
        writer.writerow(headings)
        for values in table:
            if delimiter == ";":
                values = [str(x).replace(".", ",") if type(x) is float else x for x in values]
            writer.writerow(values)
    return name, text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def test_any_way_of_writing_rows_gives_their_requests(requests_of):
    rng = random.Random(0)
    for _ in range(200):
        rows = random_rows(rng)
        name, data = written_file(rng, rows)
        wanted = [(prompt, Options(**options)) for prompt, options in rows]
        assert requests_of(name, data, quotes=True) == wanted, data


def test_a_damaged_file_gives_requests_or_messages_and_never_a_crash(requests_of):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(300):
        name, data = written_file(rng, random_rows(rng))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            junk = rng.choice([b"", b'"', b"\0", b"\xff", b"\r", b"\n", b"[", b"{", b"e9", b"\t"])
            data = data[:at] + junk + data[at + rng.randint(0, 3) :]
        try:
            outcomes.update(map(type, requests_of(name, data)))
        except ExlkitError as error:
            assert name in str(error)
            outcomes.add(ExlkitError)
    assert outcomes == {tuple, str, ExlkitError}
