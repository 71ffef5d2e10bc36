"""docs/reference.md lists every public name, member, parameter and default, and no others."""

import ast
import dataclasses
import inspect
import re
import typing

import pytest
from helpers import ROOT

import exlkit
import exlkit.compat
from exlkit.loading.settings import Settings

PAGE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))
CLASSES = [name for name in SECTIONS if inspect.isclass(getattr(exlkit, name, None))]


def rows(section):
    """Return each row's name, with its parameters in brackets if it has any, and its next cell."""
    found = re.findall(r"^\| `(\w+)(\(.*?\))?` \|(.*?)\|", SECTIONS[section], re.M)
    assert len({name for name, _, _ in found}) == len(found)
    return {name: (parameters, cell.strip()) for name, parameters, cell in found}


def written_signature(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            parameters.append("**")
        elif parameter.default is not parameter.empty:
            parameters.append(f"{parameter.name}={parameter.default!r}")
        elif parameter.name != "self":
            parameters.append(parameter.name)
    return f"({', '.join(parameters)})"


def check_signatures(owner, section):
    for name, (parameters, _) in rows(section).items():
        member = getattr(owner, name, None)
        wanted = written_signature(member) if inspect.isroutine(member) else ""
        assert re.sub(r"\*\*\w+", "**", parameters) == wanted, name


def test_every_exported_name_is_listed():
    listed = [name for name in SECTIONS if hasattr(exlkit, name)]
    listed += [*rows("Functions"), *rows("Errors"), *rows("Types for annotations")]
    assert sorted(listed) == sorted(exlkit.__all__)
    assert sorted(rows("exlkit.compat")) == sorted(exlkit.compat.__all__)
    assert tuple(rows("FinishReason")) == typing.get_args(exlkit.FinishReason)
    check_signatures(exlkit, "Functions")


@pytest.mark.parametrize("name", [name for name in CLASSES if name != "Options"])
def test_every_member_is_listed(name, model):
    cls = getattr(exlkit, name)
    members = {*dir(model if cls is exlkit.Model else cls), *getattr(cls, "__annotations__", ())}
    assert set(rows(name)) == {member for member in members if not member.startswith("_")}
    check_signatures(cls, name)
    if constructor := re.search(rf"^`{name}(\(.*?\))`", SECTIONS[name], re.M):
        assert constructor[1] == written_signature(cls)


@pytest.mark.parametrize("cls", [Settings, exlkit.Options])
def test_every_keyword_is_listed_with_its_default(cls):
    listed = rows(cls.__name__)
    assert set(listed) == {field.name for field in dataclasses.fields(cls)}
    for field in dataclasses.fields(cls):
        _, cell = listed[field.name]
        if cell.startswith("`"):
            assert ast.literal_eval(cell.strip("`")) == field.default, field.name
        else:
            assert field.default in (None, ()), field.name
