"""Perplexity and KL divergence against transformers, and reading texts of any length."""

import io
import itertools
import json
import math
import random

import numpy as np
import pytest
import reference
import torch
from helpers import CHECKPOINTS, EXL2, GPTQ, ROOT, copy_of, edit_json, read_json
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

import exlkit
from exlkit.cli.main import main
from kernels_bench import corpus, quality
from kernels_bench.corpus import Corpus, tokenize_in_pieces

TEXT = "The value of the first argument is returned, unless it is None. " * 9
GPTQ_3_BITS = CHECKPOINTS / "tiny-llama-gptq3"
PROSE = (ROOT / "LICENSE").read_text()


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


@pytest.fixture
def perplexity(capsys):
    def run(*arguments):
        assert main(["perplexity", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def windows_of(folder, size):
    tokenizer = reference.transformers.AutoTokenizer.from_pretrained(folder)
    bos, ids = tokenizer.encode(""), tokenizer.encode(TEXT, add_special_tokens=False)
    stride = size - len(bos)
    return [bos + ids[start : start + stride] for start in range(0, len(ids), stride)]


def pipe_in(monkeypatch, data):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize("folder", [GPTQ, EXL2])
def test_perplexity_against_transformers(folder, text_file, perplexity):
    found = perplexity(text_file, "-m", folder, "-l", 50)
    windows, model = windows_of(folder, 50), reference.with_decoded_weights(folder)
    counts = [len(window) - 1 for window in windows]
    batches = [torch.tensor([window]) for window in windows]
    losses = [model(batch, labels=batch).loss.item() for batch in batches]
    assert (found["tokens"], found["model"], found["text"]) == (
        sum(counts),
        str(folder),
        str(text_file),
    )
    assert found["perplexity"] == pytest.approx(math.exp(np.average(losses, weights=counts)), 0.01)


def test_divergence_against_torch(text_file, perplexity, monkeypatch):
    monkeypatch.setattr(quality, "_SLICE_BYTES", 7 * 4 * 503)
    found = perplexity(text_file, "-m", GPTQ_3_BITS, "--reference", GPTQ, "-l", 50)

    windows = windows_of(GPTQ, 50)
    targets = torch.tensor([token for window in windows for token in window[1:]])
    logprobs = []
    for folder in (GPTQ_3_BITS, GPTQ):
        with exlkit.load(folder) as model:
            logits = np.concatenate([model.logits(window)[:-1] for window in windows])
        logprobs.append(torch.tensor(logits).double().log_softmax(-1))
    functional = torch.nn.functional
    divergences = functional.kl_div(*logprobs, log_target=True, reduction="none").sum(-1).numpy()
    losses = [functional.nll_loss(rows, targets, reduction="none").numpy() for rows in logprobs]
    own, of_reference = np.exp(np.mean(losses, axis=1))
    root_count = math.sqrt(len(targets))
    wanted = {
        "perplexity": own,
        "standard_error": own * losses[0].std() / root_count,
        "reference_perplexity": of_reference,
        "perplexity_difference": own - of_reference,
        "perplexity_difference_error": (own * losses[0] - of_reference * losses[1]).std()
        / root_count,
        "kl_divergence": divergences.mean(),
        "kl_divergence_error": divergences.std() / root_count,
        "top1_agreement": (logprobs[0].argmax(-1) == logprobs[1].argmax(-1)).numpy().mean(),
    }
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)
    assert list(found["kl_divergence_percentiles"].values()) == pytest.approx(
        np.percentile(divergences, [50, 90, 99, 99.9, 100]), rel=1e-4
    )


def test_logits_come_in_bounded_slices_and_are_computed_once(text_file, perplexity, monkeypatch):
    monkeypatch.setattr(quality, "_SLICE_BYTES", 20 * 4 * 503)
    spans = []
    forward = exlkit.backends.cpu.backend.CpuBackend.forward
    monkeypatch.setattr(
        "exlkit.backends.cpu.backend.CpuBackend.forward",
        lambda self, batch: spans.extend(batch) or forward(self, batch),
    )
    found = perplexity(text_file, "-m", GPTQ, "-l", 128)
    assert max(span.logits for span in spans) <= 20
    assert sum(len(span.tokens) for span in spans) <= found["tokens"] + len(spans)


def test_percentiles_of_a_long_text_come_from_a_bounded_sample(text_file, perplexity, monkeypatch):
    arguments = text_file, "-m", GPTQ_3_BITS, "--reference", GPTQ
    exact = perplexity(*arguments)
    monkeypatch.setattr(quality, "_MAX_KEPT_DIVERGENCES", 64)
    sampled = perplexity(*arguments)
    percentiles, exact_percentiles = (
        run.pop("kl_divergence_percentiles") for run in (sampled, exact)
    )
    assert sampled == exact and percentiles["max"] == exact_percentiles["max"]
    assert 0 < abs(percentiles["p50"] / exact_percentiles["p50"] - 1) < 0.3


def test_several_models_read_stdin_once(text_file, perplexity, monkeypatch, tmp_path, capsys):
    alone = [perplexity(text_file, "-m", folder)["perplexity"] for folder in (GPTQ, EXL2)]
    pipe_in(monkeypatch, TEXT.encode("utf-16"))
    records = perplexity("-m", GPTQ, "-m", EXL2, "-t", "1,2", "--plot", tmp_path / "plot.svg")
    assert [record["perplexity"] for record in records] == [alone[0], alone[0], alone[1], alone[1]]
    assert records[0]["text"] == "stdin" and "file size" in (tmp_path / "plot.svg").read_text()

    arguments = [text_file, "-m", GPTQ, "--cache-bits", "16,8", "--reference", GPTQ]
    assert main(["perplexity", *map(str, arguments)]) == 0
    *_, titles, first, second = capsys.readouterr().out.splitlines()
    assert "KL" in titles and "+0.000 ± 0.000" in first and "8-bit cache" in second


def test_a_table_says_when_its_models_were_scored_differently(text_file, tmp_path, capsys):
    short = copy_of(GPTQ, tmp_path)
    edit_json(short / "config.json", max_position_embeddings=32)
    for other, is_alike in ((GPTQ_3_BITS, True), (short, False), (EXL2, False)):
        assert main(["perplexity", *map(str, [text_file, "-m", GPTQ, "-m", other])]) == 0
        table = capsys.readouterr().out
        assert ("cannot be compared" not in table) == is_alike
        assert ("tokens in windows of 32" in table) == (other == short)


def test_a_cache_that_needs_a_gpu_is_refused_before_any_scoring(text_file, error_of, monkeypatch):
    monkeypatch.setattr("kernels_bench.variants.has_nvidia_gpu", lambda: False)
    monkeypatch.setattr("exlkit.load", None)
    assert "need an NVIDIA GPU" in error_of(
        "perplexity", text_file, "-m", GPTQ, "--cache-bits", "16,4"
    )


def test_only_as_much_text_is_read_as_is_scored():
    class Endless:
        characters = 0

        def read(self, count):
            self.characters += count
            return "word " * (count // 5)

    source = Endless()
    tokens = Corpus("endless", source, io.StringIO()).tokens(
        exlkit.load_tokenizer(GPTQ).encode, 512
    )
    assert len(list(tokens)) == 512 and source.characters <= 2 * corpus.PIECE_CHARACTERS


def sentencepiece_like():
    """A tokenizer that puts a space before a text, and merges across words."""
    tokenizer = Tokenizer(models.BPE(unk_token="?"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.train_from_iterator(
        [PROSE], trainers.BpeTrainer(vocab_size=300, special_tokens=["?"])
    )
    return lambda text: tokenizer.encode(text).ids


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.train_from_iterator([PROSE, "语言模型" * 9], trainers.BpeTrainer(vocab_size=300))
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize(
    "new_encoder", [sentencepiece_like, byte_level, lambda: exlkit.load_tokenizer(GPTQ).encode]
)
def test_a_text_in_pieces_has_the_tokens_of_the_whole(new_encoder, monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_CHARACTERS", 1100)
    encode, rng = new_encoder(), random.Random(0)
    odd_parts = ["\n\n", "   ", "</s>", "12345", "é", "语言模型", "\t"]
    for separator, parts in [(" ", PROSE.split() + odd_parts * 9), ("", [*"语言模型", "the"])]:
        text = separator.join(rng.choices(parts, k=5000))
        pieces = [text[start : start + 1100] for start in range(0, len(text), 1100)]
        found = list(tokenize_in_pieces(pieces, encode))
        assert len(found) > 4
        assert list(itertools.chain(*found)) == encode(text)[len(encode("")) :]


def test_mistakes(text_file, error_of, tmp_path):
    other = copy_of(GPTQ, tmp_path)
    without_merges = read_json(other / "tokenizer.json")["model"] | {"merges": []}
    edit_json(other / "tokenizer.json", model=without_merges)
    assert "other tokens" in error_of("perplexity", text_file, "-m", GPTQ, "--reference", other)
    assert "Cannot read" in error_of("perplexity", tmp_path / "absent.txt", "-m", GPTQ)
    for data, named in [(b"", "too short"), ("café au lait".encode("cp1252"), "not UTF-8")]:
        text_file.write_bytes(data)
        assert named in error_of("perplexity", text_file, "-m", GPTQ)
