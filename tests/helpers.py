"""Paths, and small tools for making variants of the tiny checkpoints."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).parent.parent
CHECKPOINTS = ROOT / "tests/data/checkpoints"
TEMPLATES = ROOT / "tests/data/templates"
MODEL_NAMES = sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir())
GPTQ = CHECKPOINTS / "tiny-llama-gptq4-actorder"
EXL2 = CHECKPOINTS / "tiny-llama-exl2"
EXLKIT = [sys.executable, "-m", "exlkit"]


def cases(name):
    return read_json(ROOT / f"tests/data/cases/{name}.json")["cases"]


def case_name(case):
    return case["name"]


def expected(name):
    tensors = load_file(CHECKPOINTS / f"{name}.expected.safetensors")
    return tensors["input_ids"].tolist(), tensors["logits"]


def relative_error(found, wanted):
    assert found.shape == wanted.shape
    return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 500, count).tolist()


def copy_of(source, tmp_path):
    return Path(shutil.copytree(source, tmp_path / source.name))


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path, values):
    path.write_text(json.dumps(values), encoding="utf-8")


def edit_json(path, **changes):
    """A value of ... removes the key."""
    values = (read_json(path) if path.exists() else {}) | changes
    write_json(path, {key: value for key, value in values.items() if value is not ...})


def edit_tensors(folder, change):
    (path,) = folder.glob("*.safetensors")
    tensors = {name: values.copy() for name, values in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path)


def run_cli(*arguments, stdin=b"", **options):
    done = subprocess.run(
        [*EXLKIT, *map(str, arguments)], input=stdin, capture_output=True, timeout=120, **options
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr
    return done


def run_script(*arguments, stdin=""):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def worker_of(model):
    return model._worker


def backend_of(model):
    return model._worker.engine.backend


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def record_passes(model, monkeypatch):
    """Return a list that gets the length of each span of each forward pass from now on."""
    backend, passes = backend_of(model), []
    forward = backend.forward

    def recording(spans):
        passes.append([len(span.tokens) for span in spans])
        return forward(spans)

    monkeypatch.setattr(backend, "forward", recording)
    return passes
