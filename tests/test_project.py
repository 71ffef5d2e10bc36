"""What the project promises: its layers, and examples that run."""

import ast
import re
import shlex
import shutil
from contextlib import ExitStack

import pytest
import reference
from family_models import STORED, STORED_ADAPTERS
from helpers import GPTQ, ROOT
from servers import serving_here
from vision_reference import Reference

import exlkit
from exlkit.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [
    path for package in ("exlkit", "kernels_bench") for path in (ROOT / package).rglob("*.py")
]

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
    "model __init__",
    "kernels_bench server compat",
    "cli __main__",
]
# These share a layer, and still may not import each other.
APART = {"chat", "vision", "kernels_bench", "server", "compat"}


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
    monkeypatch.setattr("exlkit.loading.opening.starter_folder", lambda progress: GPTQ)
    for name in ("MODEL", "OWNER/NAME@4.0bpw"):
        shutil.copytree(GPTQ, name)
    for name, adapter in zip(("ADAPTER", "OTHER_ADAPTER"), STORED_ADAPTERS, strict=True):
        shutil.copytree(STORED / adapter, name)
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
    for command in ("chat.command", "serve"):
        monkeypatch.setattr(f"exlkit.cli.{command}.run", lambda arguments: 0)
    monkeypatch.setattr("kernels_bench.models.measure_bandwidth", lambda threads: 1e10)
    for name in ("old.json", "new.json"):
        shutil.copy(ROOT / "tests/data/released/bench/model.json", name)
    with ExitStack() as stack:
        if "--url" in line:
            server = stack.enter_context(serving_here(stack.enter_context(exlkit.load(GPTQ))))
            line = line.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
            assert f":{server.port}/" in line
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
