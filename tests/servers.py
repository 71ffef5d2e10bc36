"""Starts `exlkit serve` on loopback, for the tests that talk to a real server."""

import http.client
import json
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from helpers import EXLKIT, GPTQ

from exlkit.server.access import AccessPolicy
from exlkit.server.runner import Server
from exlkit.server.service import Service


@contextmanager
def serving(*flags, folder=GPTQ):
    """Run `exlkit serve` with these flags, in a process of its own."""
    command = [*EXLKIT, "serve", "-m", folder, "--port", "0", "-t", "1", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"(http://127\.0\.0\.1:(\d+)/v1)", log)):
                log += (line := process.stderr.readline())
                assert line, log
            with _client(found[1]) as client:
                yield SimpleNamespace(
                    process=process,
                    port=int(found[2]),
                    log=log,
                    client=client,
                    access=_access(found[1]),
                )
            process.terminate()
            assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def send(server, path, body=None, **headers):
    """Send a GET, or a POST if there is a body, and return the connection."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(
        "GET" if body is None else "POST",
        path,
        data,
        {"Content-Type": "application/json"} | headers,
    )
    return connection


def ask(server, path, body=None, **headers):
    """Return the status and the JSON of the response to one request."""
    connection = send(server, path, body, **headers)
    response = connection.getresponse()
    found = response.status, json.loads(response.read())
    connection.close()
    return found


def await_health(server, **wanted):
    """Wait until /health shows these values, and return all that it shows."""
    deadline = time.monotonic() + 30
    while not wanted.items() <= (health := ask(server, "/health")[1]).items():
        assert time.monotonic() < deadline, health
        time.sleep(0.01)
    return health


def ask_stream(server, path, body):
    """Return the status, and the JSON of each event of a streamed response."""
    connection = send(server, path, body | {"stream": True})
    response = connection.getresponse()
    lines = response.read().decode().split("\n\n")
    connection.close()
    *events, last = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert last == "[DONE]"
    return response.status, [json.loads(event) for event in events]


@contextmanager
def serving_here(model, policy=None, **settings):
    """Serve a loaded model from a thread. It starts at once, and the test can patch it."""
    service = Service(model, "tiny", **{"defaults": {}, "max_queue": 128} | settings)
    server = Server(service, policy or AccessPolicy())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with _client(f"http://127.0.0.1:{port}/v1") as client:
                yield SimpleNamespace(port=port, client=client, uvicorn=server, listener=listener)
        finally:
            server.handle_exit(signal.SIGTERM, None)
            thread.join()


def _access(url):
    return {"base_url": url, "api_key": "secret", "max_retries": 0}


def _client(url):
    return openai.OpenAI(**_access(url), http_client=openai.DefaultHttpxClient(trust_env=False))
