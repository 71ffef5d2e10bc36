"""`exlkit inspect --verify`."""

import json

import pytest
from helpers import GPTQ

from exlkit.cli.main import main


@pytest.fixture
def short_warm_up(devices, monkeypatch):
    if devices != "real":
        monkeypatch.setattr("exlkit.cli.verify._WARM_UP_STEPS", 2)


def test_sound_gpus_agree_with_the_cpu(short_warm_up, capsys):
    assert main(["inspect", str(GPTQ), "--verify"]) == 0
    printed = capsys.readouterr().out
    assert "the GPUs agree with the CPU" in printed and "exllamav2 0.3.2, torch 2." in printed


def test_a_fault_in_decode_alone_is_found(short_warm_up, capsys, monkeypatch):
    from exlkit.backends.exllama.rope import RopeTable

    write = RopeTable.write
    monkeypatch.setattr(
        RopeTable, "write", lambda table, positions: write(table, positions - positions[0])
    )
    assert main(["inspect", str(GPTQ), "--verify", "--json"]) == 1
    outcome = json.loads(capsys.readouterr().out)["verification"]
    assert outcome["prompt_error"] < outcome["limit"] < outcome["decode_error"]
    assert not outcome["agrees"]
