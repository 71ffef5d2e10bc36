"""The real huggingface_hub client, against a small hub on loopback."""

import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import reference
from helpers import EXL2, run_cli

from exlkit.quantize.starter import STARTER


def sha(data):
    return hashlib.sha1(data).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")[1:]
        name, (action, revision, *file) = "/".join(parts[:2]), [*parts[2:], "", ""]
        branches = self.server.repositories.get(name)
        if branches is None:
            return self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if action == "refs":
            refs = [{"name": one, "ref": one, "targetCommit": "0" * 40} for one in branches]
            return self.answer({"branches": refs, "tags": [], "converts": []})
        found = [one for one in branches if (revision or "main") in (one, sha(one.encode()))]
        if not found:
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        commit, files = sha(found[0].encode()), branches[found[0]]
        if action == "resolve":
            data = files[file[0]]
            if file[0] == self.server.failing and self.command == "GET":
                return self.answer(b"", 403)
            return self.answer(data, 200, {"X-Repo-Commit": commit, "ETag": sha(data)})
        if action == "tree":
            rows = [{"path": n, "size": len(data), "oid": sha(data)} for n, data in files.items()]
            return self.answer([row | {"type": "file"} for row in rows])
        return self.answer(
            {"id": name, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        )

    do_HEAD = do_GET

    def answer(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.failing = [], None
        branches = {"main": {"README.md": b"Hi"}, "4.0bpw": files_of(EXL2) | {"x.bin": b"pickle"}}
        server.repositories = {"org/tiny": branches}
        inherited = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        server.environment = inherited | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "EXLKIT_CACHE": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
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


def test_the_starter_is_converted_once(hub, tmp_path):
    reference.build(tmp_path / "float")
    hub.repositories[STARTER] = {"main": files_of(tmp_path / "float")}
    with ThreadPoolExecutor(2) as pool:  # two processes race for it
        first, second = pool.map(lambda _: generate(hub), range(2))
    assert len(list((tmp_path / "cache").iterdir())) == 1
    assert first.stdout == second.stdout != "" and "exl2 at 6." in first.stderr
    hub.requests.clear()
    assert generate(hub).stdout == first.stdout and hub.requests == []
