"""What a type checker makes of the public API."""

import dataclasses
import inspect
import re
import subprocess
import sys
import typing

import pytest
from helpers import ROOT

import exlkit
from exlkit.loading.settings import Settings

PROGRAM = """\
import exlkit

model = exlkit.load(context=5, progress=print)
options: exlkit.OptionKeywords = {"temperature": 0.5, "stop": ["a", 2]}
text: str = model.generate("a", exlkit.Options(seed=1), **options).text
model.generate("a", temprature=0.5)  # wrong
model.stream("a", max_tokens="ten")  # wrong
exlkit.load(contex=5)  # wrong
exlkit.inspect(threads="2")  # wrong
model.generate_many(["a"], top_k=0.5)  # wrong

async def reply() -> exlkit.Result:
    return await model.stream("a", logits_processor=lambda token_ids, logits: logits * 2)
"""

# Following exlkit's imports into torch and transformers would take minutes.
CONFIG = f"""\
[mypy]
mypy_path = {ROOT}
follow_imports = skip
[mypy-exlkit,exlkit.model,exlkit.loading.inspection,exlkit.loading.settings,exlkit.util.progress]
follow_imports = silent
[mypy-exlkit.generation.options,exlkit.generation.results,exlkit.generation.stream]
follow_imports = silent
[mypy-numpy.*]
follow_imports_for_stubs = true
"""


@pytest.mark.parametrize(
    ("keywords", "dataclass"),
    [(exlkit.LoadKeywords, Settings), (exlkit.OptionKeywords, exlkit.Options)],
)
def test_the_typed_keywords_are_the_fields_of_their_dataclass(keywords, dataclass):
    assert typing.get_type_hints(keywords) == typing.get_type_hints(dataclass)


def test_mypy_rejects_wrong_keywords_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = [str(n) for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    found = re.findall(r"(\w+)\.py:(\d+): error", output)
    assert found == [("program", line) for line in wrong], output


def classes_in(annotation):
    if isinstance(annotation, type) and annotation.__module__.startswith("exlkit"):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def test_the_types_of_public_attributes_are_exported():
    exported = [getattr(exlkit, name) for name in exlkit.__all__]
    for cls in filter(inspect.isclass, exported):
        annotations = []
        if dataclasses.is_dataclass(cls):
            annotations += typing.get_type_hints(cls).values()
        for name, member in vars(cls).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and not name.startswith("_"):
                annotations.append(typing.get_type_hints(function).get("return"))
        for annotation in annotations:
            assert [held for held in classes_in(annotation) if held not in exported] == [], cls
