import json

import pytest

from exlkit.cli.main import main
from kernels_bench import kernels, models
from kernels_bench.machine import measure_bandwidth


@pytest.fixture(autouse=True)
def small_bandwidth_buffer(monkeypatch):
    for module in (models, kernels):
        monkeypatch.setattr(module, "measure_bandwidth", lambda t: measure_bandwidth(t, 1 << 22))


@pytest.fixture
def no_footprint(monkeypatch):
    """Spare a test the process that each model would otherwise be loaded in."""
    monkeypatch.setattr(models, "measure_footprint", lambda folder, settings: {})


@pytest.fixture
def bench(capsys):
    def run(*arguments):
        assert main(["bench", "-o", "json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def error_of(capsys):
    def run(*arguments):
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    return run
