import json
import os
import re
import signal
import subprocess

import pytest
from helpers import EXL2, EXLKIT, GPTQ, ROOT, run_cli

from exlkit import Stream
from exlkit.cli.config_files import read_config
from exlkit.cli.main import COMMANDS, build_parser, main
from exlkit.cli.terminal import harmless
from exlkit.util import progress

SHORT = ["-n", "8", "--seed", "0"]
ENDLESS = [*EXLKIT, "generate", "-m", GPTQ, "-l", "200000", "--ignore-eos", "Hi"]


@pytest.fixture
def result_of(capsys):
    def run(*arguments):
        assert main(["generate", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_text_goes_to_stdout_and_the_rest_to_stderr(model):
    done = run_cli("generate", "-m", GPTQ, *SHORT, "Hi")
    wanted = model.generate([{"role": "user", "content": "Hi"}], max_tokens=8, seed=0)
    assert done.stdout == wanted.text.removesuffix("\n") + "\n"
    assert "tokens/s" in done.stderr and "finished: length" in done.stderr
    assert run_cli("generate", "-q", "-m", GPTQ, *SHORT, "Hi").stderr == ""


def test_the_template_applies_if_there_is_one_unless_raw(result_of, model, exl2_model):
    def prompt(loaded, *arguments):
        ids = result_of("-m", loaded.info.path, *SHORT, *arguments, "Hi")["prompt_token_ids"]
        return loaded.tokenizer.decode(ids, decode_special_tokens=True)

    assert prompt(model) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert prompt(model, "--system", "S").startswith("<|im_start|>system\nS<|im_end|>")
    assert prompt(model, "--raw") == "Hi"
    assert prompt(exl2_model) == "<s> Hi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stdin_under_an_ascii_locale(encoding, model):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    stdin = "é\r\n你好".encode(encoding)
    done = run_cli("generate", "-m", GPTQ, "--raw", *SHORT, stdin=stdin, env=environment)
    wanted = model.generate("é\n你好", max_tokens=8, seed=0).text
    assert done.stdout.rstrip("\n") == wanted.rstrip("\n")


def test_a_dash_means_stdin(model):
    done = run_cli("generate", "-m", GPTQ, "--raw", *SHORT, "-", stdin=b"The value")
    wanted = model.generate("The value", max_tokens=8, seed=0).text
    assert done.stdout.rstrip("\n") == wanted.rstrip("\n")


def test_stops_biases_and_special_tokens(result_of):
    def ending(*flags):
        result = result_of("-m", GPTQ, *SHORT, *flags, "Hi")
        return result["text"], result["finish_reason"]

    assert ending("--logit-bias", "2=99") == ("", "eos")
    assert ending("--logit_bias", "2=99", "--decode-special-tokens") == ("<|im_end|>", "eos")
    assert ending("--logit-bias", "9=99", "--stop", "x", "--stop-id", "9") == ("", "stop")


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_ends_the_reply_with_its_metrics():
    with subprocess.Popen(ENDLESS, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130
    assert b"finished: cancelled" in stderr and b"Traceback" not in stderr


def test_a_closed_pipe_ends_it_quietly():
    with subprocess.Popen(ENDLESS, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(20)
        process.stdout.close()
        assert process.wait(60) == 141
        assert b"Error" not in process.stderr.read()


@pytest.mark.parametrize("closed", [0, 1, 2])
def test_a_stream_that_is_closed_from_the_start_disturbs_no_other(closed):
    command = [*EXLKIT, "generate", "-m", GPTQ, *SHORT, "--json", "Hi"]
    done = subprocess.run(["sh", "-c", f'"$@" {closed}>&-', "sh", *command], capture_output=True)
    assert done.returncode == 0
    assert closed == 1 or len(json.loads(done.stdout)["token_ids"]) == 8


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_a_closed_stdin_is_named_where_it_is_needed(command, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", None)
    assert main([command, "-m", str(GPTQ)]) == 1
    assert re.search("stdin.* is closed", capsys.readouterr().err)


def test_flags_override_configs_and_paths_are_relative_to_them(result_of, tmp_path):
    (tmp_path / "tiny").symlink_to(EXL2)
    first, second = tmp_path / "first.toml", tmp_path / "second.toml"
    text = 'model = "tiny"\nmax-tokens = 3\nrope_scale = 2\n[logit_bias]\n9 = 99\n'
    first.write_text(text, encoding="utf-16", newline="\r\n")
    second.write_text("max_tokens = 2\n")
    assert result_of("--config", first, "Hi")["token_ids"] == [9] * 3
    both = ["--config", first, "--config", second]
    assert result_of(*both, "Hi")["token_ids"] == [9] * 2
    assert result_of(*both, "-n", 1, "-ry", 2, "Hi")["token_ids"] == [9]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("temprature = 1", "Did you mean temperature"),
        ('top_p = "high"', "top_p is 'high'"),
        ("[sampling]\ntop_p = 1", "top level"),
        ("top_p =", "line 1"),
        ("model = 3", "model is 3"),
        ('grammar = "gone.gbnf"', "There is no file gone.gbnf"),
        (r'model = "C:\Users\me"', "single quotes"),
    ],
)
def test_a_bad_config_is_named(text, named, tmp_path, capsys):
    (tmp_path / "bad.toml").write_text(text + "\n")
    assert main(["generate", "-m", str(GPTQ), "--config", str(tmp_path / "bad.toml"), "Hi"]) == 1
    stderr = capsys.readouterr().err
    assert "bad.toml" in stderr and named in stderr


def test_the_example_configs_are_valid():
    paths = list((ROOT / "configs").glob("*.toml"))
    assert paths and all(map(read_config, paths))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["-m", "absent", "Hi"], "no folder absent"),
        (["-m", GPTQ, "--top-p", "2", "Hi"], "--top-p: '2' should be a number from 0 to 1"),
        (["-m", GPTQ, "-l", "4", "A longer prompt"], "context is 4"),
        (["-m", GPTQ], "prompt is empty"),
    ],
)
def test_mistakes_give_a_message_and_a_status(arguments, named):
    done = run_cli("generate", *arguments)
    assert done.returncode != 0 and done.stdout == "" and named in done.stderr


def test_inspect(capsys):
    assert main(["inspect", str(EXL2), "-rs", "4"]) == 0
    assert "linear x4, theta 50000  (config.json, rope_scale)" in capsys.readouterr().out
    assert main(["inspect", str(EXL2), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eos_token_ids"] == [2]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, capsys):
    with pytest.raises(SystemExit) as raised:
        main([command, "--help"])
    assert raised.value.code == 0 and f"\n  exlkit {command}" in capsys.readouterr().out


def test_escape_sequences_are_made_harmless():
    assert harmless("a\x1b[2J\x9b\x07\r\n\tb") == "a␛[2J\ufffd␇\n\tb"


def test_a_repeated_flag_says_what_it_drops(capsys):
    flags = ["-n", "1", "--max_tokens", "2", "--raw", "--no-raw", "--seed", "1", "--seed", "1"]
    parsed = build_parser(["generate"]).parse_args(["generate", *flags])
    assert (parsed.max_tokens, parsed.raw) == (2, False)
    assert main(["generate", "-q", "-m", "absent", "-m", str(GPTQ), *flags, "Hi"]) == 0
    warnings = capsys.readouterr().err.splitlines()[-3:]
    assert [line.split()[2] for line in warnings] == ["-m", "--max_tokens", "--no-raw"]
    assert "replaces 'absent'" in warnings[0]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--stop", "\\n\\n"], "stop holds a backslash"),
        (["--banned-strings", "a", "--banned-strings", "\\nUser:"], "banned_strings holds"),
        (["--choices", "yes,no"], "only the one choice 'yes,no'"),
        (["--stop", "\n", "--stop", "\\newpage", "--choices", "a,b", "--choices", "c"], None),
    ],
)
def test_text_that_is_probably_mistyped_is_warned_of(flags, warning):
    done = run_cli("generate", "-q", "-m", GPTQ, "-n", 1, *flags, "Hi")
    assert done.returncode == 0
    assert (warning in done.stderr) if warning else not done.stderr


def test_a_config_may_name_files_beside_it(tmp_path):
    (tmp_path / "s.json").write_text('{"const": 7}', encoding="utf-16")
    (tmp_path / "g.gbnf").write_bytes(b'# old Mac\rroot ::= "a"')
    (tmp_path / "system.txt").write_text("Be brief.\r\n", encoding="utf-8-sig")
    config = tmp_path / "c.toml"
    config.write_text('schema = "s.json"\nsystem-file = "system.txt"')
    assert read_config(config) == {"schema": '{"const": 7}', "system": "Be brief."}
    (tmp_path / "poet").mkdir()
    config.write_text('lora = { poet = "poet", hub = "OWNER/NAME" }')
    assert read_config(config) == {"lora": {"poet": str(tmp_path / "poet"), "hub": "OWNER/NAME"}}
    config.write_text('grammar = "g.gbnf"')
    assert read_config(config) == {"grammar": '# old Mac\nroot ::= "a"'}


def test_a_bad_schema_file_gets_its_line_and_column(tmp_path, capsys):
    (tmp_path / "s.json").write_text('{\n  "type": "object"\n  "title": "a"\n}')
    (tmp_path / "c.toml").write_text('schema = "s.json"')
    with pytest.raises(SystemExit):
        main(["generate", "--schema", str(tmp_path / "s.json"), "Hi"])
    assert main(["generate", "--config", str(tmp_path / "c.toml"), "Hi"]) == 1
    message = "s.json is not valid JSON: Expecting ',' delimiter at line 3, column 3."
    assert capsys.readouterr().err.count(message) == 2


def test_a_system_message_comes_from_a_file_only_when_asked(tmp_path, model, capsys):
    path = tmp_path / "system.txt"
    path.write_text("Be brief.\n")
    for flag, system in [("--system-file", "Be brief."), ("--system", str(path))]:
        assert main(["generate", "-m", str(GPTQ), "--json", *SHORT, flag, str(path), "Hi"]) == 0
        stdout, stderr = capsys.readouterr()
        assert f"\n{system}user" in model.tokenizer.decode(
            json.loads(stdout)["prompt_token_ids"]
        ).replace("\nuser", "user")
        assert ("use --system-file" in stderr) == (flag == "--system")


def test_files_come_before_the_prompt(result_of, model, tmp_path):
    (tmp_path / "notes.txt").write_text("Notes\n")

    def prompt(*arguments):
        result = result_of("-m", GPTQ, *SHORT, "-f", tmp_path / "notes.txt", *arguments)
        return model.tokenizer.decode(result["prompt_token_ids"])

    assert prompt("Why?") == "user\nNotes\n\nWhy?\nassistant\n"
    assert prompt() == "user\nNotes\nassistant\n"
    assert prompt("--raw", "more") == "Notes\nmore"


def test_piped_text_is_named_but_neither_read_nor_waited_for(monkeypatch, capsys, model):
    reader, writer = os.pipe()
    command = ["generate", "-m", str(GPTQ), "--json", *SHORT, "Hi"]
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main([*command, "-q"]) == 0 and capsys.readouterr().err == ""
        os.write(writer, b"Notes")
        assert main([*command, "-q"]) == 0 and "Add -f -" in capsys.readouterr().err
        os.close(writer)
        assert main([*command, "-f", "-"]) == 0
    stdout, stderr = capsys.readouterr()
    assert "Notes\n\nHi" in model.tokenizer.decode(json.loads(stdout)["prompt_token_ids"])
    assert "-f -" not in stderr


def test_logprobs_are_printed(capsys, model):
    assert main(["generate", "-q", "-m", str(GPTQ), *SHORT, "--logprobs", "2", "--raw", "Hi"]) == 0
    printed = [float(line.split()[0]) for line in capsys.readouterr().err.splitlines()]
    wanted = model.generate("Hi", max_tokens=8, seed=0, logprobs=2).logprobs
    assert printed == pytest.approx([position.logprob for position in wanted], abs=1e-4)


def test_a_terminal_gets_a_bar_only_while_a_prompt_is_slow(monkeypatch, capsys):
    monkeypatch.setattr(progress, "stderr_is_terminal", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(Stream, "progress", progress.Progress("prompt", 1, 4))
    for waits, has_bar in [([True], False), ([True, False], True)]:
        monkeypatch.setattr(Stream, "wait", lambda stream, seconds, waits=waits: waits.pop())
        assert main(["generate", "-m", str(GPTQ), *SHORT, "Hi"]) == 0
        assert bool(re.search("Reading the prompt.*25%", capsys.readouterr().err)) == has_bar


@pytest.mark.parametrize(
    ("command", "name", "is_warned"),
    [
        (["generate", "Hi"], "sql=", True),
        (["generate", "Hi", "--adapter", "sql"], "sql=", False),
        (["generate", "Hi"], "", False),
        (["perplexity", str(ROOT / "LICENSE")], "sql=", True),
        (["perplexity", str(ROOT / "LICENSE")], "", False),
    ],
)
def test_a_named_adapter_that_goes_unused_gets_a_warning(command, name, is_warned, capsys):
    adapter = ROOT / "tests/data/families/tiny-llama-lora-qv"
    assert main([*command, "-m", str(GPTQ), "-n", "4", "--lora", f"{name}{adapter}"]) == 0
    assert ("the base model" in capsys.readouterr().err) == is_warned


def test_adapters_are_chosen_by_name(result_of):
    adapter = ROOT / "tests/data/families/tiny-llama-lora-qv"
    flags = ["-m", GPTQ, "-n", "1", "--logprobs", "0", "--temperature", "0", "Hi"]
    plain = result_of(*flags)["logprobs"]
    adapted = result_of(*flags, "--lora", adapter)["logprobs"]
    named = ["--lora", f"a={adapter}", "--lora", f"b={adapter}"]
    assert adapted != plain == result_of(*flags, *named)["logprobs"]
    assert result_of(*flags, *named, "--adapter", "b")["logprobs"] == adapted
