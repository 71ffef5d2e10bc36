"""The real huggingface_hub client, against a small hub on loopback."""

import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from helpers import EXL2, GPTQ, ROOT, run_cli

from exlkit.checkpoint.hub import READ_FILES, VOCABULARY_FILES
from exlkit.quantize.starter import STARTER


@functools.cache  # one test's file is large, and is asked for many times
def sha(data):
    return hashlib.sha1(data).hexdigest()


def commit_of(files):
    return sha(repr({name: sha(data) for name, data in files.items()}).encode())


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.server.is_silent:
            self.server.closing.wait()
            return None
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        name, (action, revision, *file) = "/".join(parts[:2]), [*parts[2:], "", ""]
        branches = self.server.repositories.get(name)
        if branches is None:
            return self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if action == "refs":
            refs = [{"name": one, "ref": one, "targetCommit": "0" * 40} for one in branches]
            return self.answer({"branches": refs, "tags": [], "converts": []})
        commits = {branch: commit_of(files) for branch, files in branches.items()}
        found = [branch for branch in branches if (revision or "main") in (branch, commits[branch])]
        if not found:
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = commits[found[0]], branches[found[0]]
        if action == "resolve":
            data = files[file[0]]
            if file[0] == self.server.failing and self.command == "GET":
                return self.answer(b"", 403)
            headers = {"X-Repo-Commit": commit, "ETag": sha(data)}
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.answer(data[int(wanted[1]) : int(wanted[2]) + 1], 206, headers)
            return self.answer(data, 200, headers)
        if action == "tree":
            rows = [{"path": n, "size": len(data), "oid": sha(data)} for n, data in files.items()]
            return self.answer([row | {"type": "file"} for row in rows])
        siblings = [{"rfilename": path, "size": len(data)} for path, data in files.items()]
        return self.answer({"id": name, "sha": commit, "siblings": siblings})

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.failing = [], None
        server.bytes_sent = 0
        server.is_silent, server.closing = False, threading.Event()
        branches = {"main": {"README.md": b"Hi"}, "4.0bpw": files_of(EXL2) | {"x.bin": b"pickle"}}
        server.repositories = {"org/tiny": branches}
        inherited = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        server.environment = inherited | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "EXLKIT_CACHE": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


def generate(hub, *arguments, **environment):
    flags = ["-n", 5, "--seed", 0, "Hi"]
    return run_cli("generate", *arguments, *flags, env=hub.environment | environment)


def test_a_branch_downloads_once_and_then_works_offline(hub):
    wanted = generate(hub, "-m", EXL2).stdout
    assert generate(hub, "-m", "org/tiny@4.0bpw").stdout == wanted != ""
    assert not any("x.bin" in request for request in hub.requests)
    hub.requests.clear()
    assert generate(hub, "-m", "org/tiny@4.0bpw", HF_HUB_OFFLINE="1").stdout == wanted
    assert "HF_HUB_OFFLINE" in generate(hub, "-m", "org/other", HF_HUB_OFFLINE="1").stderr
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("org/tiny", "branches are: 4.0bpw, main"),
        ("org/tiny@9bpw", "no revision '9bpw'. Its branches are: 4.0bpw"),
        ("org/absent", "neither a folder here nor a model"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, named):
    done = generate(hub, "-m", name)
    assert done.returncode == 1 and named in done.stderr


def test_a_download_that_failed_part_way_does_not_load_offline(hub):
    hub.failing = "generation_config.json"  # without which the model would still run
    assert generate(hub, "-m", "org/tiny@4.0bpw").returncode == 1
    assert generate(hub, "-m", "org/tiny@4.0bpw", HF_HUB_OFFLINE="1").returncode == 1
    hub.failing = None
    assert generate(hub, "-m", "org/tiny@4.0bpw").returncode == 0


def test_a_hub_that_never_answers_gives_way_to_the_cache(hub):
    wanted = generate(hub, "-m", "org/tiny@4.0bpw").stdout
    hub.is_silent = True
    done = generate(hub, "-m", "org/tiny@4.0bpw", HF_HUB_ETAG_TIMEOUT="1")
    assert done.stdout == wanted != "" and "Using the cached copy of org/tiny" in done.stderr
    done = generate(hub, "-m", "org/other", HF_HUB_ETAG_TIMEOUT="1")
    assert done.returncode == 1 and "could not be downloaded" in done.stderr


def run_python(hub, program, **environment):
    command = [sys.executable, "-c", program]
    options = {"capture_output": True, "text": True, "timeout": 120, "check": True}
    return subprocess.run(command, env=hub.environment | environment, **options).stdout


def test_offline_a_missing_file_that_is_never_read_does_not_matter(hub):
    hub.repositories["org/tiny"]["4.0bpw"]["trainer_state.json"] = b"{}"
    run_python(
        hub,
        "from huggingface_hub import snapshot_download as get\n"
        "get('org/tiny', revision='4.0bpw', ignore_patterns='trainer_state.json')",
    )
    assert generate(hub, "-m", "org/tiny@4.0bpw", HF_HUB_OFFLINE="1").returncode == 0


def test_an_update_that_is_not_whole_leaves_the_earlier_commit_in_use(hub):
    wanted = generate(hub, "-m", "org/tiny@4.0bpw").stdout
    files = hub.repositories["org/tiny"]["4.0bpw"]
    (weights,) = (name for name in files if name.endswith(".safetensors"))
    files[weights] += b" "
    hub.requests.clear()
    program = "import exlkit; print(exlkit.load_tokenizer('org/tiny@4.0bpw').encode(''))"
    assert run_python(hub, program) == "[1]\n"
    assert not any(weights in request for request in hub.requests)
    hub.failing = weights
    assert generate(hub, "-m", "org/tiny@4.0bpw").stdout == wanted != ""
    assert generate(hub, "-m", "org/tiny@4.0bpw", HF_HUB_OFFLINE="1").stdout == wanted


def inspect(hub, *arguments):
    done = run_cli("inspect", *arguments, "-gs", "1,1", "--json", env=hub.environment)
    return json.loads(done.stdout)


def test_inspect_reads_only_headers_and_says_so(hub, tmp_path):
    files = files_of(GPTQ)
    (weights,) = (name for name in files if name.endswith(".safetensors"))
    files[weights] += bytes(40 << 20)
    hub.repositories["org/large"] = {"main": files}
    found, wanted = inspect(hub, "org/large"), inspect(hub, GPTQ)
    assert hub.bytes_sent < 1 << 20 and not list(tmp_path.rglob("*.safetensors"))
    assert "only their headers" in found["skipped_checks"][0] and wanted["skipped_checks"] == []
    apart = {"path": None, "skipped_checks": None}
    assert found | apart == wanted | apart and found["gpu_plan"]

    files["config.json"] = files["config.json"].replace(b"512", b"640")
    assert "config.json implies [640" in inspect(hub, "org/large")["problems"][0]


def test_inspect_makes_every_check_of_a_model_that_is_downloaded(hub):
    assert generate(hub, "-m", "org/tiny@4.0bpw").returncode == 0
    assert inspect(hub, "org/tiny@4.0bpw")["skipped_checks"] == []


@pytest.mark.hub
def test_inspect_on_the_real_hub(tmp_path):
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    done = run_cli("inspect", STARTER, "--json", env=environment)
    if "could not be downloaded" in done.stderr:
        pytest.skip("the hub cannot be reached")
    assert json.loads(done.stdout)["weight_bytes"] == 2 * 134_515_008
    assert not list(tmp_path.rglob("*.safetensors"))


def test_every_file_that_is_read_is_downloaded():
    downloaded = {*READ_FILES, *(file for form in VOCABULARY_FILES for file in form)}
    named = set()
    for package in ("chat", "checkpoint", "families", "text", "vision"):
        for source in (ROOT / "exlkit" / package).rglob("*.py"):
            code = source.read_text(encoding="utf-8")
            if source.name != "hub.py":
                named.update(re.findall(r'"([\w.]+\.(?:json|jinja|model|txt))"', code))
    assert "generation_config.json" in named and named <= downloaded


def test_the_starter_is_converted_once(hub, tmp_path):
    reference = pytest.importorskip("reference", reason="it needs torch")
    reference.build(tmp_path / "float")
    hub.repositories[STARTER] = {"main": files_of(tmp_path / "float")}
    with ThreadPoolExecutor(2) as pool:  # two processes race for it
        first, second = pool.map(lambda _: generate(hub), range(2))
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert first.stdout == second.stdout != "" and "exl2 at 6." in first.stderr
    hub.requests.clear()
    assert generate(hub).stdout == first.stdout and hub.requests == []
