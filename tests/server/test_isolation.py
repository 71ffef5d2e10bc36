"""One client's trouble is no other's, and each error gets the status of its cause."""

import json
import socket
import threading

import pytest
from helpers import GPTQ, backend_of, wait_until
from servers import ask, ask_stream, await_health, send, serving_here

import exlkit
from exlkit.server import responses, runner

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def own_model():
    with exlkit.load(GPTQ, backend="cpu", threads=1, context=4096) as model:
        yield model


def start_without_reading(server, stream):
    """Ask for more logprobs than the buffers between the server and the client hold."""
    body = {"prompt": "Hi", "ignore_eos": True, "logprobs": 100, "max_tokens": 150, "n": 2}
    data = json.dumps(body | {"stream": stream})
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
    client.sendall(f"{head}\r\n\r\n{data}".encode())
    return client


def stalled_connections(server):
    connections = list(server.uvicorn.server_state.connections)
    return [connection for connection in connections if connection.flow.write_paused]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_gives_up_its_places_and_is_dropped(
    own_model, monkeypatch, stream
):
    with serving_here(own_model, max_queue=2) as server:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        with start_without_reading(server, stream):
            wait_until(lambda: stalled_connections(server))
            await_health(server, running=0, open_sequences=0)
            assert ask(server, COMPLETIONS, SHORT | {"n": 2})[0] == 200
            assert len(stalled_connections(server)) == 1
        wait_until(lambda: not server.uvicorn.server_state.connections)

        monkeypatch.setattr(runner, "STALLED_SECONDS", 0.05)
        with start_without_reading(server, stream) as client:
            assert client.recv(12) == b"HTTP/1.1 200"
            wait_until(lambda: not server.uvicorn.server_state.connections)
            await_health(server, running=0, open_sequences=0)


def test_a_stream_sends_comments_while_it_has_no_token(own_model, monkeypatch):
    backend, may_go_on = backend_of(own_model), threading.Event()
    forward = backend.forward
    monkeypatch.setattr(backend, "forward", lambda spans: may_go_on.wait(30) and forward(spans))
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    with serving_here(own_model) as server:
        response = send(server, COMPLETIONS, SHORT | {"stream": True}).getresponse()
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
        may_go_on.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


def test_the_status_follows_the_cause_and_not_the_moment(own_model, monkeypatch):
    (token,) = own_model.tokenizer.encode("a")
    impossible = {"prompt": "x", "choices": ["a"], "logit_bias": {token: float("-inf")}}
    with serving_here(own_model) as server:
        assert ask(server, COMPLETIONS, impossible)[0] == 400
        _, (event,) = ask_stream(server, COMPLETIONS, impossible)
        assert event["error"]["type"] == "invalid_request_error"
        with monkeypatch.context() as patch:
            patch.setattr(backend_of(own_model), "forward", lambda spans: 1 / 0)
            status, body = ask(server, COMPLETIONS, SHORT)
            assert status == 500 and "ZeroDivision" in body["error"]["message"]
            _, (event,) = ask_stream(server, COMPLETIONS, SHORT)
            assert event["error"]["type"] == "server_error"
        await_health(server, status="ok", open_sequences=0)


def test_a_schema_that_would_overflow_the_stack_gets_a_400(server):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(3000)}
    for schema in [{"$ref": "#/$defs/d0", "$defs": links | {"d3000": {}}}, {"$ref": "#"}]:
        status, body = ask(server, COMPLETIONS, SHORT | {"schema": schema})
        assert status == 400 and "cannot be enforced" in body["error"]["message"]
    assert ask(server, COMPLETIONS, SHORT)[0] == 200


def test_a_body_of_too_many_values_is_refused_unparsed(server):
    for values in ["[]," * 300_000, "1," * 1_100_001]:
        status, body = ask(server, COMPLETIONS, '{"metadata": [' + values)
        assert status == 400 and "too many values" in body["error"]["message"]
