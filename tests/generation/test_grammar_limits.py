"""Grammars that would crash llguidance or keep it busy, and spellings that it misreads."""

import gc
import json
import re
import threading
from collections import Counter

import pytest
from grammar_fuzz import random_grammar
from helpers import GPTQ, run_script, wait_until

import exlkit
from exlkit import RequestError
from exlkit.cli.main import main
from exlkit.generation.grammar import constraint

HOT = {"temperature": 99, "top_p": 1}


def chained_schema(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": 7}}}


def chained_rules(length):
    links = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(length))
    return f'start: r0\n{links}r{length}: "a"'


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"schema": chained_schema(5000)}, "chained too deeply"),
        ({"grammar": chained_rules(9000)}, "chained too deeply"),
        ({"grammar": chained_rules(9000) + " <|im_start|> <[5-400]>"}, "chained too deeply"),
        ({"schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"grammar": "root ::= " + "(" * 5000}, "cannot be enforced"),
        ({"regex": "a" * 2_000_000}, "over 2,000,000 characters"),
        ({"regex": "\ud800"}, "cannot be enforced"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_grammar_that_cannot_be_compiled_is_refused_and_the_next_one_works(model, options, named):
    with pytest.raises(RequestError, match=named):
        model.stream("x", **options)
    assert model.generate("x", choices="yes").text == "yes"


def test_in_a_batch_it_is_that_rows_error(tmp_path):
    rows = [{"prompt": "x", "schema": chained_schema(length)} for length in (5000, 2)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    main(["batch", "-m", str(GPTQ), str(source), "-o", str(output)])
    records = [json.loads(line) for line in output.read_text().splitlines()]
    (failed,) = [record for record in records if record.get("error")]
    assert "chained too deeply" in failed["error"]
    assert "7" in [record.get("text") for record in records]


def test_long_chains_within_the_limit_work(model):
    assert model.generate("x", schema=chained_schema(100)).text == "7"
    assert model.generate("x", grammar=chained_rules(100)).text == "a" * 101


def test_random_grammars_are_refused_or_followed(model):
    outcomes = Counter(random_grammar(seed, model) for seed in range(60))
    assert outcomes["ran and checked"] >= 20 and outcomes["refused"] >= 5


def test_a_slow_mask_holds_up_no_other_reply_and_changes_nothing(model, monkeypatch):
    options = {"regex": "[a-z]{20}", "seed": 1}
    wanted = model.generate("x", **options)
    compute_mask, may_go_on = constraint._compute_mask, threading.Event()
    masks = []

    def hold_the_third(matcher):
        masks.append(None)
        if len(masks) == 3:
            assert may_go_on.wait(60)
        return compute_mask(matcher)

    monkeypatch.setattr(constraint, "_compute_mask", hold_the_third)
    held = model.stream("x", **options)
    wait_until(lambda: len(masks) == 3)
    assert len(model.generate("y", max_tokens=8, ignore_eos=True).token_ids) == 8
    assert model.generate("y", choices="yes").text == "yes"
    assert model.status.running == 1
    may_go_on.set()
    assert held.result.token_ids == wanted.token_ids


def test_a_mask_over_the_time_limit_fails_its_own_request(model, monkeypatch):
    compute_mask = constraint._compute_mask

    def lower_the_limit_afterwards(matcher):
        mask = compute_mask(matcher)
        monkeypatch.setattr(constraint, "MAX_MASK_SECONDS", -1)
        return mask

    monkeypatch.setattr(constraint, "_compute_mask", lower_the_limit_afterwards)
    stream = model.stream("x", regex="[a-y]{20}")
    with pytest.raises(RequestError, match="cannot go on: one token takes it over"):
        list(stream)
    assert model.status.healthy


def test_a_grammars_thread_ends_with_its_replies():
    before = set(threading.enumerate())
    with exlkit.load(GPTQ, backend="cpu", threads=1) as model:
        streams = [model.stream("x", regex="[a-z]{9}") for _ in range(3)]
        (thread,) = [t for t in set(threading.enumerate()) - before if t.name == "exlkit grammar"]
        assert all(len(stream.result.text) == 9 for stream in streams)
    del streams
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


FORK_AND_EXIT = """
import os, sys, exlkit
model = exlkit.load(sys.argv[1], backend="cpu", threads=1)
model.generate("x", choices="a")
if os.fork() == 0:
    sys.exit()
print(os.wait()[1], model.generate("x", choices="b").text)
"""


def test_a_forked_child_exits_without_disturbing_the_trial_process():
    assert run_script("-c", FORK_AND_EXIT, GPTQ) == "0 b\n"


@pytest.mark.parametrize(
    ("gbnf", "pattern"),
    [
        (r"root ::= [\u0400-\u04FF]{3}", "[\u0400-\u04ff]{3}"),
        (r'root ::= "\u00e9\U0001F999\x41\u0022\[\\\n"', re.escape('é🦙A"[\\\n')),
        ('root ::= start "!"\nstart ::= "go"', "go!"),
        ('root\t::=\t"a" # it\'s "odd [\n', "a"),
        ('root ::= a-b a_b A-B 1st\na-b ::= "1"\na_b ::= "2"\nA-B ::= "3"\n1st ::= "4"', "1234"),
        (r"root ::= [&&] [~~] [\]] [\x5e] [\u002d] [/] [+-]", r"&~\]\^-/[+-]"),
        ('root ::= "a\tb" [.] "."', r"a\tb\.\."),
    ],
)
def test_gbnf_as_llama_cpp_reads_it(model, gbnf, pattern):
    for seed in range(3):
        assert re.fullmatch(pattern, model.generate("x", grammar=gbnf, seed=seed, **HOT).text)


def test_a_dot_in_gbnf_matches_a_newline(model):
    (newline,) = model.tokenizer.encode("\n")
    assert model.generate("x", grammar="root ::= .", logit_bias={newline: 100}).text == "\n"


@pytest.mark.parametrize("regex", [r"\d{40}", r"[\d]{40}", r"[^\D]{40}"])
def test_a_digit_in_a_regex_is_ascii(model, regex):
    assert re.fullmatch("[0-9]{40}", model.generate("x", regex=regex, seed=0, **HOT).text)
