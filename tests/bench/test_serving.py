"""`bench --url`, against exlkit's own server and against a scripted one."""

import http.server
import json
import threading
from contextlib import contextmanager

import pytest
from helpers import GPTQ
from servers import serving_here

import exlkit
from exlkit.cli.main import main
from kernels_bench import report

PIECE = {"choices": [{"text": "a", "finish_reason": None}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}


@contextmanager
def scripted(events, status=200, wait_for=None):
    """Yield the URL of a server that streams these events, and the list of its requests."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({"path": self.path, "key": self.headers["Authorization"], **body})
            if wait_for and len(requests) > 1:
                wait_for.wait(30)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b": a comment\r\n\r\n")
            for event in events:
                text = event if isinstance(event, str) else json.dumps(event)
                self.wfile.write(f"data:{text}\r\n\r\n".encode())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def test_two_servers_side_by_side(bench, tmp_path):
    with exlkit.load(GPTQ) as model, serving_here(model) as first, serving_here(model) as second:
        urls = [f"http://127.0.0.1:{first.port}/v1", f"http://127.0.0.1:{second.port}"]
        results = bench(
            *("--url", urls[0], "--url", urls[1], "--clients", "1,3", "-p", 100, "-n", 12, "-r", 2),
            *("--plot", tmp_path / "plot.svg", "--save", tmp_path / "run.json"),
        )
    rows = results["rows"]
    assert [(row["test"], row["url"]) for row in rows] == [
        (test, url) for test in ("pp100+tg12", "pp100+tg12 x3") for url in urls
    ]
    for row in rows:
        assert row["generated_tokens"] == 12 and 70 < row["prompt_tokens"] < 130
        assert 0 < row["first_token_p50_ms"] <= row["first_token_p99_ms"]
        assert 0 < row["p50_ms"] <= row["p90_ms"] <= row["p99_ms"]
    ratios = [a / b for a, b in zip(rows[0]["samples_ts"], rows[1]["samples_ts"], strict=True)]
    assert rows[1]["first_server_ratio_min"] == min(ratios)
    assert "between tokens ms" in report.render(results, "table")
    assert "clients" in (tmp_path / "plot.svg").read_text()
    compared = bench("--compare", tmp_path / "run.json", tmp_path / "run.json")
    assert [row["change"] for row in compared["rows"]] == [0] * 4


def test_clients_call_at_once_and_the_key_is_not_stored(bench):
    everyone = threading.Barrier(4)
    with scripted([PIECE, PIECE, PIECE, END, "[DONE]"], wait_for=everyone) as (url, requests):
        results = bench("--url", url, "-m", "name", "--clients", 4, "-r", 1, "--api-key", "hush")
    assert "hush" not in json.dumps(results)
    assert results["rows"][0]["generated_tokens"] == 3  # with no usage, the pieces are counted
    assert len({request["prompt"] for request in requests}) == 5
    for request in requests:
        assert (request["path"], request["key"]) == ("/v1/completions", "Bearer hush")
        assert request["model"] == "name" and request["ignore_eos"]


@pytest.mark.parametrize(("asked", "warnings"), [(2, 0), (3, 1)])
def test_replies_that_end_early_are_warned_of(asked, warnings, capsys):
    with scripted([PIECE, PIECE, END]) as (url, _):
        assert main(f"bench --url {url} -m name --clients 1,2 -n {asked} -r 1".split()) == 0
    assert capsys.readouterr().err.count(f"{url} gave replies of 2 tokens") == warnings


@pytest.mark.parametrize(
    ("events", "status", "named"),
    [
        ([PIECE], 200, "did not stream a whole reply"),
        ([PIECE, {"error": {"message": "out of memory"}}], 200, "out of memory"),
        (["<html>"], 200, "did not answer as OpenAI"),
        ([], 401, "--api-key"),
        ([], 429, "answered 429"),
    ],
)
def test_a_failed_request_fails_the_run(events, status, named, error_of):
    with scripted(events, status) as (url, _):
        assert named in error_of("bench", "--url", url, "-m", "name")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["-d", 5], "own model"), (["-l", 99], "--context does not go"), (["-n", 0], "above 0")],
)
def test_flags_that_a_server_cannot_take(arguments, named, error_of):
    with scripted([]) as (url, requests):
        assert named in error_of("bench", "--url", url, *arguments)
        assert "should be an address" in error_of("bench", "--url", url.removeprefix("http://"))
    assert not requests
