"""Each route and field of the first release gets the response that it got then, or a fuller one."""

import pytest
from helpers import ROOT, read_json
from servers import ask, ask_stream

EXCHANGES = read_json(ROOT / "tests/data/released/server-exchanges.json")
# Under these keys, only the types must agree.
VARYING = {"id", "created", "timings", "cached_tokens", "pages", "free_pages"}


def assert_holds(found, wanted, varies=False):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert_holds(found[key], value, varies or key in VARYING)
    elif isinstance(wanted, list):
        for found_item, wanted_item in zip(found, wanted, strict=True):
            assert_holds(found_item, wanted_item, varies)
    elif not varies:
        assert found == (pytest.approx(wanted, abs=0.05) if isinstance(wanted, float) else wanted)


@pytest.mark.parametrize("exchange", EXCHANGES, ids=lambda exchange: exchange["name"])
def test_a_released_exchange(server, exchange):
    request = ask_stream if isinstance(exchange["response"], list) else ask
    status, response = request(server, exchange["path"], exchange["body"])
    assert status == exchange["status"]
    assert_holds(response, exchange["response"])
