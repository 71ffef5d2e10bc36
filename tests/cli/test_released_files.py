"""What users typed and stored with the first release keeps its meaning."""

import json
import shlex
import shutil

import pytest
from helpers import GPTQ, ROOT, read_json, run_cli

from exlkit import Options
from exlkit.cli import flags
from exlkit.cli.config_files import read_config
from exlkit.cli.main import COMMANDS, build_parser, main
from exlkit.loading.settings import Settings

RELEASED = ROOT / "tests/data/released"
BATCH_INPUTS = sorted(path for path in (RELEASED / "batch").iterdir() if ".out" not in path.name)
CONFIG_VALUES = read_json(RELEASED / "configs/values.json")


def as_json(value):
    return json.loads(json.dumps(value, default=str))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_parses_to_the_same_value(command):
    parser = build_parser([command])
    command_lines = read_json(RELEASED / "command-lines.json")
    own_lines = [line for line in command_lines if line.split()[0] == command]
    assert own_lines
    for line in own_lines:
        parsed = vars(parser.parse_args(shlex.split(line)))
        for name, value in command_lines[line].items():
            # A flag that has since become repeatable gives a list of one.
            assert as_json(parsed[name]) in (value, [value]), line


@pytest.mark.parametrize("name", CONFIG_VALUES)
def test_configs_give_the_same_values(name):
    values = read_config(RELEASED / "configs" / name)
    for cls in (Settings, Options):
        keywords = flags.pick(values, cls)
        checked = cls(**keywords)
        values |= {key: getattr(checked, key) for key in keywords}
    assert as_json(values) == CONFIG_VALUES[name]


def test_saved_chats_open_whole_and_go_on(tmp_path):
    script = [
        f"/load {RELEASED}/chat/image.json",
        f"/save {tmp_path}/image.json",
        f"/load {RELEASED}/chat/text.json",
        "More",
        f"/save {tmp_path}/text.json",
    ]
    done = run_cli("chat", "-m", GPTQ, "--choices", "ok", stdin="\n".join(script).encode())
    assert done.returncode == 0
    assert read_json(tmp_path / "image.json") == read_json(RELEASED / "chat/image.json")
    assert read_json(tmp_path / "text.json")["messages"] == [
        *read_json(RELEASED / "chat/text.json")["messages"],
        {"role": "user", "content": "More"},
        {"role": "assistant", "content": "ok"},
    ]


@pytest.mark.parametrize("source", BATCH_INPUTS, ids=lambda path: path.name)
def test_batch_outputs_resume_and_keep_their_records(source, tmp_path):
    stored = source.with_suffix(".out.jsonl")
    *finished, last = stored.read_bytes().splitlines(keepends=True)
    output = tmp_path / "out.jsonl"
    command = ["batch", str(source), "-o", str(output), "-m", str(GPTQ), "-n", "4", "--seed", "1"]

    shutil.copy(stored, output)
    assert main(command) == 0
    assert output.read_bytes() == stored.read_bytes()

    output.write_bytes(b"".join(finished) + last[:30])
    assert main(command) == 0
    *kept, added = output.read_bytes().splitlines(keepends=True)
    assert kept[: len(finished)] == finished  # then any rows that a stray quote had swallowed
    assert json.loads(added).keys() >= json.loads(last).keys()
    for key in ("line", "error", "prompt_tokens", "generated_tokens"):
        assert json.loads(added)[key] == json.loads(last)[key]
