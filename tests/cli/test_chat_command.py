"""`exlkit chat`, in a real pseudo-terminal and through pipes."""

import os
import re

import pytest
from helpers import EXL2, EXLKIT, GPTQ, read_json, run_cli, write_json

pexpect = pytest.importorskip("pexpect")

MARKDOWN = "Use **bold** vector<int>\n\n```python\ndef f():\n\n    return 1\n```\n\nend"
HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b31m <http://x/%1b]0;link> [b](http://y) end"


@pytest.fixture
def terminal(tmp_path):
    children = []

    def start(*arguments):
        environment = os.environ | {"EXLKIT_CACHE": str(tmp_path), "TERM": "xterm-256color"}
        environment |= {"PROMPT_TOOLKIT_NO_CPR": "1", "LC_ALL": "C.UTF-8"}
        environment.pop("NO_COLOR", None)
        command = [*EXLKIT[1:], *map(str, arguments), "-m", str(GPTQ)]
        children.append(
            pexpect.spawn(
                EXLKIT[0], command, env=environment, cwd=tmp_path, encoding="utf-8", timeout=60
            )
        )
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def say(child, keys, awaited):
    child.expect_exact("\x1b[?2004h")  # the line editor has the terminal
    child.send(keys + "\r")
    child.expect(awaited)
    return child.before


def leave(child):
    child.expect_exact("\x1b[?2004h")
    child.sendeof()
    child.expect(pexpect.EOF)
    child.close()
    assert child.exitstatus == 0


def test_editing_history_paste_and_commands(terminal, tmp_path):
    child = terminal("chat", "--choices", "ok", "--system", "S")
    say(child, "/help", "/retry")
    say(child, "elo\x01h\x05\x1b[Dl", "first token")  # Ctrl-A, Ctrl-E and Left
    say(child, "\x1b[200~one\ntwo\x1b[201~", "first token")
    say(child, "/set choices again", "again")
    say(child, "/retry", "first token")
    say(child, "/set top_p 7", "error: top_p is 7")
    say(child, "/sav", "Did you mean /save")
    say(child, "/save a.json", "Saved 4")
    say(child, "/reset", "empty")
    say(child, "/save a.json", "already exists")
    say(child, "/load a.json", "Loaded 4")
    say(child, "last", "cached")
    leave(child)
    said = [message["content"] for message in read_json(tmp_path / "a.json")["messages"]]
    assert said == ["S", "hello", "ok", "one\ntwo", "again"]

    child = terminal("chat", "--choices", "ok")
    child.expect_exact("\x1b[?2004h")
    child.expect(">")
    child.send("x\x15")  # gives the history time to load
    child.expect(pexpect.TIMEOUT, timeout=0.5)
    child.send("\x1b[A")
    child.expect("last")


def test_ctrl_c_ends_the_reply_and_not_the_chat(terminal):
    child = terminal("chat", "-l", 200000, "--regex", "(tick )+", "--ignore-eos")
    say(child, "go", "tick tick")
    child.sendintr()
    child.expect("finished: cancelled")
    say(child, "/set max_tokens 2", "max_tokens 2")
    say(child, "more", "finished: length")
    leave(child)


def test_a_paste_during_a_reply_waits_as_one_whole_message(terminal, tmp_path):
    pasted = "// one\n" + "long " * 1000 + "\nthree"
    child = terminal("chat", "-l", 200000, "--regex", "(tick )+", "--ignore-eos", "-n", 2000)
    assert "\x1b[?2004h" in say(child, "go", "tick tick")  # a terminal marks pastes only if asked
    child.send(f"\x1b[200~{pasted}\x1b[201~")
    child.expect("finished: length")
    say(child, "", "finished: length")
    say(child, "/save a.json", "Saved 4")
    assert read_json(tmp_path / "a.json")["messages"][2]["content"] == pasted


def test_ctrl_c_in_the_editor_is_left_to_the_editor(terminal, tmp_path, monkeypatch):
    script = "trap 'printf kept > \"$1\"; exit 0' INT; echo editing; while :; do sleep 0.1; done"
    (tmp_path / "editor").write_text(script)
    monkeypatch.setenv("VISUAL", "sh editor")
    child = terminal("chat", "--choices", "ok")
    say(child, "/edit new", "editing")
    child.sendintr()
    child.expect("first token")
    say(child, "/history", "user.*kept")


def test_markdown_is_rendered_and_code_highlighted(terminal):
    shown = say(terminal("chat", "--choices", MARKDOWN), "go", "first token")
    assert "\x1b[1mbold\x1b[0m" in shown and "vector<int>" in shown
    assert re.search(r"\x1b\[38;[\d;]+mdef\x1b", shown)


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_escape_sequences_never_reach_the_terminal(terminal, command):
    child = terminal(command, "--choices", HOSTILE, *["go"] * (command == "generate"))
    if command == "chat":
        say(child, "go", "first token")
    else:
        child.expect("first token")
    assert "title" in child.before and "end" in child.before
    assert not re.search("\x1b]|\x07|\x1b\\[2J|\x9b", child.before)


def test_a_pipe_gets_plain_text():
    done = run_cli("chat", "-m", GPTQ, "--choices", MARKDOWN, stdin="é\r\n//b\r\n".encode("utf-16"))
    assert (done.returncode, done.stdout) == (0, f"{MARKDOWN}\n" * 2)
    assert done.stderr.count("tokens/s") >= 2


def test_old_turns_are_dropped_visibly_and_the_system_prompt_stays(tmp_path):
    (tmp_path / "strict.jinja").write_text(
        "{% if messages | length > 3 and messages[0].content != 'KEEP' %}{{ 1 / 0 }}{% endif %}"
        + (GPTQ / "chat_template.jinja").read_text()
    )
    lines = ["the value of the first"] * 12 + ["x " * 200, "after", f"/save {tmp_path}/all.json"]
    flags = [
        "-l",
        150,
        "--system",
        "KEEP",
        "--choices",
        "ok",
        "--chat-template",
        tmp_path / "strict.jinja",
    ]
    done = run_cli("chat", "-m", GPTQ, *flags, stdin="\n".join(lines).encode())
    assert done.stdout == "ok\n" * 13 and "oldest 2 messages were dropped" in done.stderr
    assert done.stderr.count("error:") == 1 and "context is 150" in done.stderr
    assert len(read_json(tmp_path / "all.json")["messages"]) == 1 + 2 * 13


def test_mistakes(tmp_path):
    assert "no chat template" in run_cli("chat", "-m", EXL2).stderr
    write_json(tmp_path / "bad.json", {"messages": [1]})
    done = run_cli(
        "chat", "-m", GPTQ, stdin=f"/retry\n/load {tmp_path}/bad.json\n/set x 1".encode()
    )
    assert done.returncode == 1 and done.stderr.count("error:") == 3


def test_load_asks_twice_before_it_drops_an_unsaved_chat_and_plain_is_plain(terminal, tmp_path):
    write_json(tmp_path / "a.json", [{"role": "user", "content": "Earlier"}])
    child = terminal("chat", "--plain", "--choices", "**as is**")
    assert "**as is**" in say(child, "hello", "first token")
    say(child, "/load a.json", "unsaved")
    say(child, "/history", "hello")
    say(child, "/load a.json", "unsaved")
    say(child, "/load a.json", "user: Earlier")
