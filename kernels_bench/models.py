"""Runs a suite on a model, with its peers in turn."""

import dataclasses
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

import exlkit
from exlkit.backends.cpu.machine import default_threads
from exlkit.checkpoint.folder import Checkpoint
from exlkit.loading.opening import find_model
from exlkit.util.progress import tracked
from kernels_bench.footprint import measure_footprint
from kernels_bench.machine import describe_versions, measure_bandwidth
from kernels_bench.peers import Peer, open_peers
from kernels_bench.results import median_ratio, new_results, spread
from kernels_bench.shapes import SHAPES
from kernels_bench.suite import Case, Suite
from kernels_bench.synthetic import write_random_model
from kernels_bench.timed import GRAPH_WARM_UP, SAMPLING, Sample, Timer

_WARM_UP = (Case(64, 0), Case(0, 16))
# A sequence's last page is partly empty, and no backend's pages are larger than this.
_PAGE_SLACK = 256


def run_model_suite(
    suite: Suite, settings: Mapping[str, Any], progress: bool, footprint: bool = True
) -> dict[str, Any]:
    """`settings` are keywords of `load`."""
    cases, thread_counts = suite.cases(), suite.threads or [default_threads()]
    settings = _fit(settings, cases)
    with tempfile.TemporaryDirectory(prefix="exlkit-bench-") as scratch, ExitStack() as stack:
        if suite.shape:
            folder = Path(scratch, suite.shape)
            choices = suite.format or "gptq", suite.bits, suite.group_size
            write_random_model(folder, SHAPES[suite.shape], *choices, progress)
        else:
            folder = find_model(suite.model, progress)
        info = exlkit.inspect(folder, **settings)
        results = new_results({**dataclasses.asdict(suite), **settings, "sampling": SAMPLING})
        results["model"] = {
            "name": suite.shape or suite.model or folder.name,
            "format": info.format,
            "bits_per_weight": info.bits_per_weight,
            "file_bytes": info.weight_bytes,
        }
        if footprint:
            results["model"] |= measure_footprint(folder, settings | {"threads": thread_counts[0]})
        peers = [
            stack.enter_context(closing(peer))
            for peer in open_peers(suite, Checkpoint(folder), Path(scratch), info.context)
        ]
        for threads in thread_counts:
            with exlkit.load(folder, **settings, threads=threads, progress=progress) as model:
                results["backend"] = model.backend
                if model.info.gpu_plan:
                    results["versions"] |= describe_versions("torch", "exllamav2", "flash_attn")
                results["rows"] += _measure(
                    model, peers, cases, threads, suite.repetitions, progress
                )
        results["versions"] |= {peer.name: peer.version for peer in peers}
    return results


def _fit(settings: Mapping[str, Any], cases: Sequence[Case]) -> dict[str, Any]:
    context = settings.get("context") or max(case.context for case in (*cases, *_WARM_UP))
    if short := [case for case in cases if case.context > context]:
        raise exlkit.ExlkitError(
            f"{short[0].name} needs a context of {short[0].context}, and -l is {context}. "
            "Raise it, or leave it unset."
        )
    own = max(case.streams * (case.context - case.depth + _PAGE_SLACK) for case in cases)
    deepest = max(case.depth for case in cases)
    pool = settings.get("cache_tokens") or max(context, deepest + own + _PAGE_SLACK)
    return {**settings, "context": context, "cache_tokens": pool, "reuse_prefix": deepest > 0}


def _measure(
    model: exlkit.Model,
    peers: Sequence[Peer],
    cases: Sequence[Case],
    threads: int,
    repetitions: int,
    progress: bool,
) -> list[dict[str, Any]]:
    """Each round runs every case once on each side, so that a slow minute falls on all alike."""
    timer, on_cpu = Timer(model), model.backend.startswith("cpu")
    # A GPU is warm for a shape of batch only when its CUDA graph has been captured.
    for case in _WARM_UP if on_cpu else cases:
        for _ in range(-(-GRAPH_WARM_UP // case.generate) if case.generate and not on_cpu else 1):
            if case.context <= model.info.context:
                timer.run(case)
    samples: dict[Case, list[Sample]] = defaultdict(list)
    bandwidths: dict[Case, list[float]] = defaultdict(list)
    theirs: dict[tuple[Case, str], list[float]] = defaultdict(list)
    for case in tracked([*cases] * repetitions, "Measuring", progress):
        samples[case].append(timer.run(case))
        if on_cpu and case.generate and case.streams == 1:
            bandwidths[case].append(measure_bandwidth(threads))
        for peer in peers if case.streams == 1 else ():
            theirs[case, peer.name].append(peer.run(case, threads))

    rows = []
    for case in cases:
        rates = [sample.tokens_per_second for sample in samples[case]]
        row = _row(case, threads, samples[case])
        if bandwidths[case]:
            read = [rate * model.status.weight_bytes for rate in rates]
            row["bandwidth_gb_s"] = statistics.median(bandwidths[case]) / 1e9
            row["bandwidth_share"] = median_ratio(read, bandwidths[case])
        row["peers"] = {
            name: spread(their_rates, "ts") | {"ratio": median_ratio(rates, their_rates)}
            for (of_case, name), their_rates in theirs.items()
            if of_case == case
        }
        rows.append(row)
    return rows


def _row(case: Case, threads: int, samples: Sequence[Sample]) -> dict[str, Any]:
    row = {
        "test": case.name,
        "n_prompt": case.prompt,
        "n_gen": case.generate,
        "n_depth": case.depth,
        "streams": case.streams,
        "threads": threads,
        **spread([sample.tokens_per_second for sample in samples], "ts"),
    }
    if firsts := [one.first_token_seconds for one in samples if one.first_token_seconds]:
        row["first_token_ms"] = 1000 * statistics.median(firsts)
    if gaps := [gap for sample in samples for gap in sample.gaps]:
        row["p50_ms"], row["p99_ms"] = (1000 * np.percentile(gaps, [50, 99])).tolist()
    return row
