"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from exlkit.generation.results import Result
from exlkit.generation.status import Status
from exlkit.server.choices import FINISH_REASONS

# The version of the text format that `generate_latest` writes.
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class ServerMetrics:
    """Each choice counts as one request, at the moment when it ends."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._registry = CollectorRegistry()
        self._running = self._add(Gauge, "num_requests_running", "Sequences being computed.")
        self._waiting = self._add(Gauge, "num_requests_waiting", "Sequences waiting for a turn.")
        self._cache_usage = self._add(Gauge, "kv_cache_usage_perc", "Cache in use, from 0 to 1.")
        self._prompt_tokens = self._add(Counter, "prompt_tokens", "Prompt tokens.")
        self._generation_tokens = self._add(Counter, "generation_tokens", "Generated tokens.")
        self._cache_queries = self._add(Counter, "prefix_cache_queries", "Tokens looked up.")
        self._cache_hits = self._add(Counter, "prefix_cache_hits", "Tokens found in the cache.")
        self._queue_time = self._add_timing("request_queue_time", "Wait for the first pass.")
        self._prefill_time = self._add_timing("request_prefill_time", "Passes over the prompt.")
        self._first_token_time = self._add_timing("time_to_first_token", "Until the first token.")
        self._decode_time = self._add_timing("request_decode_time", "First token to last.")
        self._token_time = self._add_timing("request_time_per_output_token", "Mean for a token.")
        self._latency = self._add_timing("e2e_request_latency", "Until the last token.")
        self._finished = Counter(
            "vllm:request_success",
            "Sequences that have ended, by reason.",
            ["model_name", "finished_reason"],
            registry=self._registry,
        )

    def record(self, result: Result) -> None:
        """Count a sequence that has finished or was cancelled."""
        reason = FINISH_REASONS.get(result.finish_reason, "abort")
        self._finished.labels(self._model_name, reason).inc()
        metrics = result.metrics
        self._prompt_tokens.inc(metrics.prompt_tokens)
        self._generation_tokens.inc(metrics.generated_tokens)
        self._cache_queries.inc(metrics.prompt_tokens)
        self._cache_hits.inc(metrics.cached_tokens)
        if metrics.queue_seconds is not None:
            self._queue_time.observe(metrics.queue_seconds)
        if metrics.first_token_seconds is not None:
            self._prefill_time.observe(metrics.prompt_seconds)
            self._first_token_time.observe(metrics.first_token_seconds)
            self._decode_time.observe(metrics.decode_seconds)
            self._latency.observe(metrics.first_token_seconds + metrics.decode_seconds)
        if metrics.decode_tokens_per_second:
            self._token_time.observe(1 / metrics.decode_tokens_per_second)

    def record_error(self) -> None:
        """Count a sequence that failed."""
        self._finished.labels(self._model_name, "error").inc()

    def render(self, status: Status) -> bytes:
        """Return every metric in Prometheus's text format, with the gauges set from `status`."""
        self._running.set(status.running)
        self._waiting.set(status.waiting)
        self._cache_usage.set(1 - status.free_pages / status.pages)
        return generate_latest(self._registry)

    def _add(self, metric_class: Any, name: str, help_text: str, **settings: Any) -> Any:
        metric = metric_class(
            f"vllm:{name}", help_text, ["model_name"], registry=self._registry, **settings
        )
        return metric.labels(self._model_name)

    def _add_timing(self, name: str, help_text: str) -> Any:
        return self._add(Histogram, f"{name}_seconds", help_text, buckets=_SECONDS_BUCKETS)
