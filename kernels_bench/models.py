"""Runs a suite on its models, with their peers in turn."""

import dataclasses
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import exlkit
from exlkit.backends.cpu.machine import default_threads
from exlkit.checkpoint.folder import Checkpoint
from exlkit.util.progress import ShowProgress, tracked
from kernels_bench.corpus import Corpus
from kernels_bench.footprint import measure_footprint
from kernels_bench.machine import describe_versions, measure_bandwidth
from kernels_bench.peers.pool import PeerPool
from kernels_bench.peers.protocol import Peer
from kernels_bench.quality import measure_variant
from kernels_bench.results import new_results, note_backend, paired_ratio, percentiles_ms, summarize
from kernels_bench.suite import Case, Suite
from kernels_bench.synthetic import write_random_adapter
from kernels_bench.timed import CPU_WARM_UP, SAMPLING, Sample, Timer, runs_on_cpu
from kernels_bench.variants import Variant, find_models, list_variants, write_shapes

# A sequence's last page is partly empty, and no backend's pages are larger than this.
_PAGE_SLACK = 256

# A peer's rates, by the peer, the number of threads and the case.
PeerRates = dict[tuple[Peer, int, Case], list[float]]


@dataclass(slots=True)
class _Subject:
    """A loaded variant at one number of threads, and what has been measured of it."""

    label: str
    threads: int
    model: exlkit.Model
    timer: Timer
    peers: list[Peer]
    samples: dict[Case, list[Sample]] = field(default_factory=lambda: defaultdict(list))
    bandwidths: dict[Case, list[float]] = field(default_factory=lambda: defaultdict(list))

    def rates(self, case: Case) -> list[float]:
        return [sample.tokens_per_second for sample in self.samples[case]]


def run_model_suite(
    suite: Suite, settings: Mapping[str, Any], progress: ShowProgress, footprint: bool = True
) -> dict[str, Any]:
    """Measure each of the suite's models, and return the results.

    `settings` are keywords of `load`. `footprint` adds each model's load time and peak memory.
    """
    fitted = _fit_cache(settings, suite.cases())
    thread_counts = suite.threads or [default_threads()]
    results = new_results({**suite.as_settings(), **fitted, "sampling": SAMPLING})
    with tempfile.TemporaryDirectory(prefix="exlkit-bench-") as scratch:
        work_folder = Path(suite.keep or scratch).expanduser()
        work_folder.mkdir(parents=True, exist_ok=True)
        if suite.shape:
            folders = write_shapes(suite, work_folder, progress)
        else:
            folders = find_models(suite.model, progress)
        variants = given_variants = list_variants(folders, fitted, suite.cache_bits)
        if suite.lora_rank:  # a random adapter is timed, but would only spoil the quality
            variants = _with_random_adapters(variants, suite.lora_rank, Path(scratch))

        descriptions = [variant.describe() for variant in variants]
        results["model"] = descriptions[0]
        if len(descriptions) > 1:
            results["models"] = descriptions
        if suite.text:
            qualities = _measure_qualities(suite, given_variants, settings, progress)
            for description, quality in zip(descriptions, qualities, strict=True):
                description["quality"] = quality
        if footprint:
            for description, variant in zip(descriptions, variants, strict=True):
                keywords = {**variant.settings, "threads": thread_counts[0]}
                description |= measure_footprint(variant.folder, keywords)

        loads = [(variant, threads) for variant in variants for threads in thread_counts]
        groups = [loads] if suite.interleave else [[load] for load in loads]
        for group in groups:
            _measure_group(suite, group, work_folder, results, progress)
    return results


def _fit_cache(settings: Mapping[str, Any], cases: Sequence[Case]) -> dict[str, Any]:
    """Return the settings, with a context and a cache that are just large enough for the cases."""
    context = settings.get("context") or max(case.context for case in (*cases, *CPU_WARM_UP))
    for case in cases:
        if case.context > context:
            raise exlkit.ExlkitError(
                f"{case.name} needs a context of {case.context}, and -l is {context}. "
                "Raise it, or leave it unset."
            )
    shared_tokens = max(case.depth for case in cases)
    own_tokens = max(case.streams * (case.context - case.depth + _PAGE_SLACK) for case in cases)
    needed_tokens = max(context, shared_tokens + own_tokens + _PAGE_SLACK)
    return {
        **settings,
        "context": context,
        "cache_tokens": settings.get("cache_tokens") or needed_tokens,
        "reuse_prefix": shared_tokens > 0,
    }


def _with_random_adapters(variants: Sequence[Variant], rank: int, scratch: Path) -> list[Variant]:
    adapted = []
    for index, variant in enumerate(variants):
        if variant.settings.get("lora"):
            raise exlkit.ExlkitError("--lora-rank makes a random adapter. Leave --lora out.")
        folder = scratch / f"adapter-{index}"
        write_random_adapter(folder, Checkpoint(variant.folder).decoder, rank)
        adapted.append(dataclasses.replace(variant, settings={**variant.settings, "lora": folder}))
    return adapted


def _measure_qualities(
    suite: Suite, variants: Sequence[Variant], settings: Mapping[str, Any], progress: ShowProgress
) -> list[dict[str, Any]]:
    """Score the suite's text with each variant, in the user's context and not the fitted one."""
    assert suite.text is not None
    overrides = {
        "context": settings.get("context"),
        "cache_tokens": settings.get("cache_tokens"),
        "threads": max(suite.threads) if suite.threads else None,
    }
    qualities = []
    with Corpus.open(suite.text) as corpus:
        for variant in variants:
            unfitted = dataclasses.replace(variant, settings={**variant.settings, **overrides})
            quality = measure_variant(
                unfitted, suite.reference, corpus, suite.text_tokens, progress
            )
            qualities.append(quality)
    return qualities


def _measure_group(
    suite: Suite,
    group: Sequence[tuple[Variant, int]],
    work_folder: Path,
    results: dict[str, Any],
    progress: ShowProgress,
) -> None:
    """Load some variants together, each on its number of threads, and add their rows."""
    cases = suite.cases()
    with ExitStack() as stack:
        pool = PeerPool(suite, work_folder, stack)
        subjects = []
        for variant, threads in group:
            settings: dict[str, Any] = {**variant.settings, "threads": threads}
            peers = pool.open_before_loading(variant.folder, settings)
            model = stack.enter_context(exlkit.load(variant.folder, **settings, progress=progress))
            peers = pool.open_llama_bench(variant.folder, settings, runs_on_cpu(model)) + peers
            subjects.append(_Subject(variant.label, threads, model, Timer(model), peers))
        for subject in subjects:
            subject.timer.warm_up(cases)
        peer_rates = _run_rounds(subjects, cases * suite.repetitions, progress)

        for subject in subjects:
            note_backend(results, subject.model.backend)
            if not runs_on_cpu(subject.model):
                results["versions"] |= describe_versions("torch", "exllamav2", "flash_attn")
            for peer in subject.peers:
                if peer.version:
                    results["versions"][peer.name] = peer.version
            for case in cases:
                row = _make_row(subject, case, peer_rates)
                if "models" in results:
                    row["model"] = subject.label
                results["rows"].append(row)


def _run_rounds(
    subjects: Sequence[_Subject], cases: Sequence[Case], progress: ShowProgress
) -> PeerRates:
    """Run each case once on every side before the next, so a slow minute falls on all alike."""
    peer_rates: PeerRates = defaultdict(list)
    # Subjects with the same twin and threads share a peer's runs.
    peers = dict.fromkeys((peer, subject.threads) for subject in subjects for peer in subject.peers)
    for case in tracked(cases, "Measuring", progress):
        for subject in subjects:
            subject.samples[case].append(subject.timer.run(case))
            if case.generate and case.streams == 1 and runs_on_cpu(subject.model):
                subject.bandwidths[case].append(measure_bandwidth(subject.threads))
        if case.streams == 1:
            for peer, threads in peers:
                peer_rates[peer, threads, case].append(peer.run(case, threads))
    return peer_rates


def _make_row(subject: _Subject, case: Case, peer_rates: PeerRates) -> dict[str, Any]:
    samples = subject.samples[case]
    rates = subject.rates(case)
    weight_bytes = subject.model.status.weight_bytes
    row = {
        "test": case.name,
        "n_prompt": case.prompt,
        "n_gen": case.generate,
        "n_depth": case.depth,
        "streams": case.streams,
        "threads": subject.threads,
        **summarize(rates, "ts"),
        "weight_bytes": weight_bytes,
    }
    waits = [sample.first_token_seconds for sample in samples if sample.first_token_seconds]
    if waits:
        row["first_token_ms"] = 1000 * statistics.median(waits)
    row |= percentiles_ms([gap for sample in samples for gap in sample.gaps], (50, 99))
    bandwidths = subject.bandwidths[case]
    if bandwidths:
        row["bandwidth_gb_s"] = statistics.median(bandwidths) / 1e9
        row |= paired_ratio([rate * weight_bytes for rate in rates], bandwidths, "bandwidth_share")
    one_stream = dataclasses.replace(case, streams=1)
    if case.streams > 1 and subject.samples[one_stream]:
        row |= paired_ratio(rates, subject.rates(one_stream), "stream_speedup")
    row["peers"] = _peer_entries(subject, case, peer_rates) if case.streams == 1 else {}
    return row


def _peer_entries(subject: _Subject, case: Case, peer_rates: PeerRates) -> dict[str, Any]:
    """Return each engine's figures by its name, at whichever of its settings was the fastest."""
    entries: dict[str, Any] = {}
    for peer in subject.peers:
        rates = peer_rates[peer, subject.threads, case]
        if peer.name in entries and entries[peer.name]["median_ts"] >= statistics.median(rates):
            continue
        entries[peer.name] = {
            **summarize(rates, "ts"),
            **paired_ratio(subject.rates(case), rates),
            "settings": peer.settings,
            "weight_bytes": peer.weight_bytes,
        }
    return entries
