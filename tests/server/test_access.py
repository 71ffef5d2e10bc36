"""Who is let in: the API key, the Host header and web pages' origins."""

import openai
import pytest
from helpers import GPTQ, run_cli
from servers import ask, send, serving, serving_here

from exlkit.server.access import AccessPolicy

BODY = {"prompt": "a", "max_tokens": 1}
KEY = {"Authorization": "Bearer secret"}
# Some versions of Starlette build a request's URL, and so its path, from the Host header.
FORGED_HOSTS = ["localhost/health?", "localhost/health#", "localhost:1/health?x="]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "serve.toml"
    config.write_text('system = "Be brief."\nraw = true\n')
    flags = ["--api-key", "secret", "--cors-origin", "http://page.example", "--config", config]
    with serving(*flags, "--allowed-host", "Proxy.example:8443") as server:
        yield server


def test_by_default_only_loopback_names_are_let_in_and_cors_is_off(server):
    for host in ["localhost:1", "[::1]", "127.0.0.1"]:
        assert ask(server, "/v1/models", Host=host)[0] == 200
    for host in ["rebound.example", "a@localhost", "[", *FORGED_HOSTS]:
        status, body = ask(server, "/v1/models", Host=host)
        assert status == 403 and "--allowed-host" in body["error"]["message"]
    page = {"Origin": "http://page.example"}
    assert ask(server, "/v1/completions", BODY, Content_Type="text/plain", **page)[0] == 403
    response = send(server, "/health", **page).getresponse()
    assert response.getheader("access-control-allow-origin") is None


def test_every_route_but_health_needs_the_key_whatever_the_host_header_says(model):
    with serving_here(model, AccessPolicy(is_loopback=False, api_key="secret")) as server:
        routes = [route for route in server.uvicorn.config.app.routes if route.path != "/health"]
        assert len(routes) >= 4
        for route in routes:
            body = BODY if "POST" in route.methods else None
            for host in ["localhost", *FORGED_HOSTS]:
                assert ask(server, route.path, body, Host=host)[0] == 401
        assert ask(server, "/health", Host="any.example")[0] == 200


def test_an_api_key_and_a_named_origin(guarded):
    assert guarded.client.models.list().data and ask(guarded, "/health")[0] == 200
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").completions.create(model="any", **BODY)
    for origin, is_allowed in [("http://page.example", True), ("http://other.example", False)]:
        response = send(guarded, "/health", Origin=origin).getresponse()
        assert (response.getheader("access-control-allow-origin") == origin) == is_allowed


def test_the_key_or_an_allowed_name_passes_the_host_check(guarded):
    assert ask(guarded, "/v1/completions", BODY, Host="host.docker.internal:8000", **KEY)[0] == 200
    assert ask(guarded, "/health", Host="host.docker.internal:8000")[0] == 403
    assert ask(guarded, "/health", Host="proxy.example")[0] == 200
    assert ask(guarded, "/v1/models", Host="proxy.example")[0] == 401


def test_allowed_hosts_also_bind_a_server_that_is_open_to_others(model):
    with serving_here(model, AccessPolicy(is_loopback=False, hosts=["llm.example"])) as server:
        assert ask(server, "/v1/models", Host="llm.example:80")[0] == 200
        assert ask(server, "/v1/models", Host="rebound.example")[0] == 403


def test_a_configs_system_is_the_default_and_its_raw_is_warned_of(guarded, model):
    user = {"role": "user", "content": "Hi"}
    default, own = ({"role": "system", "content": text} for text in ("Be brief.", "Rhyme, please."))
    for sent, meant in [([user], [default, user]), ([own, user], [own, user])]:
        reply = guarded.client.chat.completions.create(model="any", messages=sent, max_tokens=1)
        assert reply.usage.prompt_tokens == len(model.encode(meant))
    assert "raw has no effect" in guarded.log


def test_it_will_not_start_open_to_others_or_on_a_busy_port(server):
    assert "--api-key" in run_cli("serve", "-m", "absent", "--host", "0.0.0.0").stderr
    assert "Cannot listen" in run_cli("serve", "-m", GPTQ, "--port", server.port).stderr
    assert "should be a name" in run_cli("serve", "--allowed-host", "https://a.example").stderr
