"""What the project promises: its public names, its layers, and examples that run."""

import ast
import dataclasses
import re
import shlex
import shutil

import pytest
import reference
from helpers import GPTQ, ROOT
from vision_reference import Reference

import exlkit
import exlkit.compat
from exlkit.cli.main import COMMANDS, main
from exlkit.loading.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [
    path for package in ("exlkit", "kernels_bench") for path in (ROOT / package).rglob("*.py")
]

# Names may be added here, and never removed.
PUBLIC = {
    exlkit: "BackendError ChatTemplate CheckpointError Chunk ExlkitError Metrics Model ModelInfo "
    "Options PromptTooLongError RequestError Result Rope Stream "
    "TokenLogprob TokenStreamer inspect load",
    exlkit.compat: "Settings StreamingGenerator",
}
MEMBERS = {
    exlkit.Model: "close generate generate_many logits stream",
    exlkit.Stream: "cancel result",
    exlkit.TokenStreamer: "flush is_holding matched push",
    exlkit.ChatTemplate: "render",
    exlkit.Chunk: "logprobs text token_ids",
    exlkit.TokenLogprob: "logprob token_id top",
    exlkit.Result: "finish_reason logprobs metrics prompt_token_ids text token_ids",
    exlkit.Metrics: "accepted_tokens cached_tokens decode_seconds decode_tokens_per_second "
    "drafted_tokens first_token_seconds generated_tokens image_seconds prompt_seconds "
    "prompt_tokens prompt_tokens_per_second queue_seconds",
    exlkit.ModelInfo: "architecture bits_per_weight bos_token_id cache_bytes cache_tokens "
    "chat_eos_token_ids chat_template context eos_token_ids format gpu_plan layers path rope "
    "runs_on_cpu sampling_defaults sources takes_images token_names vocab_size warnings "
    "weight_bytes",
    exlkit.compat.StreamingGenerator: "begin_stream begin_stream_ex full sequence_ids "
    "set_stop_conditions stream stream_ex warmup",
}
KEYWORDS = {
    Settings: "backend cache_bits cache_tokens chat_template context draft_model gpu_split "
    "image_options ngram_draft progress quantize_head reuse_prefix rope_alpha rope_scale rope_yarn "
    "tensor_parallel threads",
    exlkit.Options: "banned_strings choices decode_special_tokens dry_allowed_length dry_base "
    "dry_multiplier dry_range dry_sequence_breakers frequency_penalty grammar ignore_eos "
    "logit_bias logprobs logprobs_after_sampling max_tokens min_p penalize_prompt "
    "presence_penalty regex "
    "repetition_penalty schema seed stop temperature token_healing tools top_k top_p typical_p "
    "xtc_probability xtc_threshold",
}
LAYERS = [
    "util",
    "text",
    "families",
    "checkpoint",
    "quantize",
    "backends",
    "chat vision",
    "generation",
    "loading",
    "model internals __init__",
    "kernels_bench server compat",
    "cli __main__",
]
# These share a layer, and still may not import each other.
APART = {"chat", "vision", "kernels_bench", "server", "compat"}


def test_the_public_names():
    for module, names in PUBLIC.items():
        assert sorted(module.__all__) == names.split()
    for cls, names in MEMBERS.items():
        assert [name for name in dir(cls) if not name.startswith("_")] == names.split()
    assert sorted(COMMANDS) == [
        "batch",
        "bench",
        "chat",
        "generate",
        "inspect",
        "perplexity",
        "quantize",
        "serve",
    ]


@pytest.mark.parametrize("cls", KEYWORDS)
def test_the_keywords_are_kept_and_documented(cls):
    names = sorted(field.name for field in dataclasses.fields(cls))
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert names == KEYWORDS[cls].split() and [n for n in names if f"`{n}`" not in manual] == []


def part_of(module):
    package, _, rest = module.partition(".")
    return rest.partition(".")[0] or "__init__" if package == "exlkit" else package


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_imports_point_one_way():
    height = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
    for path in SOURCES:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        own = part_of(module)
        for imported in imports_of(path):
            other = part_of(imported)
            if imported.startswith(("exlkit", "kernels_bench")) and other != own:
                assert height[other] < height[own] + (own not in APART), f"{module}: {imported}"
            if other in ("torch", "exllamav2"):
                assert module.startswith("exlkit.backends.exllama."), f"{module}: {imported}"


def blocks(language):
    for page in PAGES:
        for code in re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
            yield page.name, code


@pytest.fixture
def tiny_world(tmp_path, monkeypatch):
    """A folder in which each model that the manual names is a tiny one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("exlkit.loading.info.starter_folder", lambda progress: GPTQ)
    for name in ("MODEL", "OWNER/NAME@4.0bpw"):
        shutil.copytree(GPTQ, name)
    for name in ("configs", "examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    return tmp_path


@pytest.mark.parametrize(("page", "code"), list(blocks("python")), ids=lambda text: text[:20])
def test_python_examples(page, code, tiny_world):
    if "SmolVLM" in code:
        Reference(tiny_world / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    names = {}
    exec(code, names)
    assert "exlkit" in names


# The two that wait for a user are only parsed here, and run in their own tests.
@pytest.mark.parametrize(
    "line",
    [line for _, code in blocks("sh") for line in code.splitlines() if line.startswith("exlkit ")],
)
def test_command_examples(line, tiny_world, monkeypatch):
    if "FLOAT_MODEL" in line:
        reference.build(tiny_world / "FLOAT_MODEL")
    for command in ("chat", "serve"):
        monkeypatch.setattr(f"exlkit.cli.{command}.run", lambda arguments: 0)
    assert main(shlex.split(line, comments=True)[1:]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor
