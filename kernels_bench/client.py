"""A small client for OpenAI's streamed completions, which notes when each piece arrives."""

import http.client
import itertools
import json
import threading
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from exlkit.util.errors import ExlkitError, short_repr
from kernels_bench.timed import SAMPLING

# A server may rightly be silent for minutes, while it computes other clients' prompts.
_TIMEOUT_SECONDS = 600
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """The timing of one request. The times are those of `time.perf_counter`."""

    began: float
    arrivals: list[float]  # of each piece of text
    ended: float
    prompt_tokens: int | None  # None if the server does not say
    generated_tokens: int

    @property
    def first_token_seconds(self) -> float:
        return (self.arrivals[0] if self.arrivals else self.ended) - self.began

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


class Client:
    """Calls one server. With no `model_name`, it asks for the first model that the server lists."""

    def __init__(self, url: str, model_name: str | None = None, api_key: str | None = None) -> None:
        self.url = url
        self._parts = _parse_url(url)
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise ExlkitError("--api-key should hold only printable ASCII characters.")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.model_name = model_name or self._first_model()

    def complete(self, prompt: str, max_tokens: int) -> Reply:
        """Stream one completion to its end."""
        body = {
            "model": self.model_name,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": SAMPLING["temperature"],
            "top_p": SAMPLING["top_p"],
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        arrivals = []
        usage: dict[str, Any] = {}
        is_finished = False
        began = time.perf_counter()
        with self._request("completions", body) as response:
            for event in _events(response):
                if event.get("error"):
                    raise ExlkitError(f"{self.url} failed: {short_repr(event['error'], 300)}")
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    if choice.get("text"):
                        arrivals.append(time.perf_counter())
                    if choice.get("finish_reason"):
                        is_finished = True
            generated_tokens = int(usage.get("completion_tokens") or len(arrivals))
            prompt_tokens = int(usage.get("prompt_tokens") or 0)
        if not is_finished or not generated_tokens:
            raise ExlkitError(
                f"{self.url} did not stream a whole reply, so its time would mislead. Check the "
                "server's log, and that it supports streamed completions."
            )
        return Reply(
            began=began,
            arrivals=arrivals,
            ended=time.perf_counter(),
            prompt_tokens=prompt_tokens or None,
            generated_tokens=generated_tokens,
        )

    def complete_all(self, prompts: Sequence[str], max_tokens: int) -> list[Reply]:
        """Stream a completion for every prompt at once, each on a connection of its own."""

        def call(prompt: str, future: Future[Reply]) -> None:
            try:
                future.set_result(self.complete(prompt, max_tokens))
            except Exception as error:
                future.set_exception(error)

        futures: list[Future[Reply]] = [Future() for _ in prompts]
        for prompt, future in zip(prompts, futures, strict=True):
            # An executor would make Ctrl-C wait for every reply.
            threading.Thread(target=call, args=(prompt, future), daemon=True).start()
        return [future.result() for future in futures]

    def _first_model(self) -> str:
        with self._request("models") as response:
            return str(json.load(response)["data"][0]["id"])

    @contextmanager
    def _request(
        self, route: str, body: dict[str, Any] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Yield a route's response. Whatever fails in sending or reading it is an ExlkitError."""
        parts = self._parts
        path = f"{parts.path.rstrip('/') or '/v1'}/{route}"
        address = f"{parts.scheme}://{parts.netloc}{path}"
        try:
            connection = _CONNECTIONS[parts.scheme](parts.netloc, timeout=_TIMEOUT_SECONDS)
            with closing(connection):
                if body is None:
                    connection.request("GET", path, headers=self._headers)
                else:
                    connection.request("POST", path, json.dumps(body), self._headers)
                response = connection.getresponse()
                if response.status != 200:
                    detail = short_repr(response.read(2000).decode(errors="replace"), 300)
                    advice = " Give its key with --api-key." if response.status == 401 else ""
                    raise ExlkitError(f"{address} answered {response.status}: {detail}.{advice}")
                yield response
        except (OSError, http.client.HTTPException) as error:
            raise ExlkitError(
                f"The request to {address} failed: {error}. Check that the server is running."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ExlkitError(
                f"{address} did not answer as OpenAI's API does. Check --url."
            ) from None


def _parse_url(url: str) -> urllib.parse.SplitResult:
    advice = "should be an address such as http://127.0.0.1:8000/v1"
    try:
        parts = urllib.parse.urlsplit(url)
    except ValueError:
        raise ExlkitError(f"--url is {short_repr(url)}, and {advice}.") from None
    if parts.username is not None or parts.query:
        # The results store the URL, and this message does not repeat it.
        raise ExlkitError(f"--url holds a user or a query, and {advice}. Use --api-key for a key.")
    if parts.scheme not in _CONNECTIONS or not parts.hostname:
        raise ExlkitError(f"--url is {short_repr(url)}, and {advice}.")
    return parts


def _events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """Yield the JSON value of each server-sent event."""
    for line in response:
        if line.startswith(b"data:"):
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                return
            yield json.loads(data)
