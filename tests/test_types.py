"""What a type checker makes of the public API."""

import typing

import pytest

import exlkit
from exlkit.loading.settings import Settings


@pytest.mark.parametrize(
    ("keywords", "dataclass"),
    [(exlkit.LoadKeywords, Settings), (exlkit.OptionKeywords, exlkit.Options)],
)
def test_the_typed_keywords_are_the_fields_of_their_dataclass(keywords, dataclass):
    assert typing.get_type_hints(keywords) == typing.get_type_hints(dataclass)
