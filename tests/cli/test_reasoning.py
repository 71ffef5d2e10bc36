"""Reasoning, tool calls and continuing in the commands, with a model that follows a script."""

import io
import json
import re
import sys

import pytest
import scripted_model
from helpers import GPTQ, TEMPLATES, read_json

from exlkit.cli.main import main

END = "<|im_end|>"
THOUGHT = ["assistant\n", "<think>", "\nHm", ", so.\n", "</think>", "\n\n"]
CALLS = ["<tool_call>", '{"name": "pay"}', "</tool_call>", '<tool_call>{"name": "tip"}']
SCRIPTS = {
    "@think": [[*THOUGHT, "It is", " four.", END]],
    "@call": [[*THOUGHT, *CALLS, END]],
    "@lines": [["assistant\n", "One.", "\n", "\nTwo.", END], ["\n\n", "\nAstray.", END]],
    "@paid": [["assistant\n", "Done.", END]],
}
TOOLS = json.dumps([{"type": "function", "function": {"name": name}} for name in ("pay", "tip")])
WHOLE_TEXT = "<think>\nHm, so.\n</think>\n\nIt is four."


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    template = (TEMPLATES / "chatml-tools.jinja").read_text(encoding="utf-8")
    folder = tmp_path_factory.mktemp("scripted") / "model"
    return scripted_model.build(folder, template, SCRIPTS, [END, "<|im_start|>"], do_sample=False)


@pytest.fixture
def run(thinker, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, lines=(), on_terminal=False):
        script = io.BufferedReader(io.BytesIO("\n".join(lines).encode()))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdin", io.TextIOWrapper(script))
            patch.setattr(sys.stdout, "isatty", lambda: on_terminal)
            patch.setenv("TERM", "xterm")
            assert main([*arguments, "-m", str(thinker), "-l", "2048", "-t", "1", "-q"]) == 0
        return capsys.readouterr()

    return run_command


def dim_text(output):
    return "".join(re.findall(r"\x1b\[2m([^\x1b]*)", output))


def test_a_pipe_gets_everything_unless_it_must_be_parsed(run):
    assert run("generate", "@think") == (WHOLE_TEXT + "\n", "")
    assert run("generate", "@think", "--plain", on_terminal=True).out == WHOLE_TEXT + "\n"
    for flags in (["--separate-reasoning"], ["--choices", "It is four."]):
        assert run("generate", "@think", *flags) == ("It is four.\n", "Hm, so.\n\n")
    assert run("chat", "--choices", "It is four.", lines=["@think"]).out == "It is four.\n"


def test_a_terminal_dims_the_reasoning(run):
    for output in (
        run("generate", "@think", on_terminal=True).out,
        run("chat", lines=["@think"], on_terminal=True).out,
    ):
        assert "Hm, so." in dim_text(output) and "four" not in dim_text(output)
        assert "It is four.\n" in output and "think>" not in output


def test_json_and_batch_give_the_parts(run, tmp_path):
    (tmp_path / "in.txt").write_text("@call")
    run("batch", "in.txt", "-o", "out.jsonl", "--tools", TOOLS)
    result = json.loads(run("generate", "@call", "--json", "--tools", TOOLS).out)
    for parts in (result, read_json(tmp_path / "out.jsonl")):
        assert (parts["reasoning"], parts["content"]) == ("Hm, so.", "")
        calls = [(call["name"], call["arguments"]) for call in parts["tool_calls"]]
        assert calls == [("pay", "{}"), ("tip", "{}")]


def test_a_batch_can_continue_the_messages_of_its_rows(run, tmp_path):
    chat = [{"role": "user", "content": "@think"}, {"role": "assistant", "content": "It is"}]
    (tmp_path / "in.jsonl").write_text(json.dumps(chat))
    run("batch", "in.jsonl", "-o", "out.jsonl", "--continue-final-message")
    assert read_json(tmp_path / "out.jsonl")["content"] == " four."


@pytest.mark.parametrize("first_tokens", [2, 6])
def test_continue_completes_the_reply_wherever_it_was_cut(first_tokens, run, tmp_path):
    run(
        "chat", "-n", str(first_tokens), lines=["@think", "/set max_tokens", "/continue", "/save a"]
    )
    assert read_json(tmp_path / "a")["messages"][1:] == [
        {"role": "assistant", "content": "It is four.", "reasoning_content": "Hm, so."}
    ]


def test_continue_after_a_blank_line_adds_no_other(run, tmp_path):
    chat = [{"role": "user", "content": "@lines"}, {"role": "assistant", "content": "One.\n\n"}]
    (tmp_path / "a").write_text(json.dumps(chat))
    run("chat", "--load", "a", lines=["/continue", "/save"])
    assert read_json(tmp_path / "a")["messages"][-1]["content"] == "One.\n\nTwo."


def test_calls_are_shown_and_answered_in_a_chat(run, tmp_path):
    lines = ["@call", "/result 5", "/result @paid", "/save a"]
    output = run("chat", "--tools", TOOLS, lines=lines, on_terminal=True).out
    assert "tool call: pay({})" in output and "tool call: tip({})" in output
    _, reply, *results, answer = read_json(tmp_path / "a")["messages"]
    assert [result["tool_call_id"] for result in results] == [c["id"] for c in reply["tool_calls"]]
    assert answer["content"] == "Done."


def test_template_variables_are_merged_from_configs_flags_and_rows(run, tmp_path):
    """The template refuses every chat, with a message that shows its variables."""
    (tmp_path / "c.toml").write_text("think = true\n[chat_template_kwargs]\na = 1\nb = 1")
    shown = "{% if c %}{{ raise_exception([enable_thinking, a, b, c] | string) }}{% endif %}Hi"
    (tmp_path / "in.jsonl").write_text('{"prompt": "x", "chat_template_kwargs": {"c": 3}}')
    flags = ["--config", "c.toml", "--no-think", "--chat-template-kwargs", '{"b": 2}']
    run("batch", "in.jsonl", "-o", "out.jsonl", "--chat-template", shown, *flags)
    assert "[False, 1, 2, 3]" in read_json(tmp_path / "out.jsonl")["error"]


def test_no_think_reaches_the_template_or_warns(run, capsys):
    def prompt_length(*flags):
        result = json.loads(run("generate", "@think", "--json", "-n", "1", *flags).out)
        return len(result["prompt_token_ids"])

    assert prompt_length("--no-think") > prompt_length("--think") == prompt_length()
    assert "'enable_thinking': False" in run("chat", lines=["/set think off"]).err
    assert main(["generate", "-m", str(GPTQ), "-n", "1", "--no-think", "Hi"]) == 0
    assert "cannot be switched" in capsys.readouterr().err
