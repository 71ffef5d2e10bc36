import os

import pytest
from helpers import CHECKPOINTS

import exlkit

# No test may reach a hub but the one that test_hub.py starts.
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def model():
    """A byte-level tokenizer and a ChatML template."""
    with exlkit.load(CHECKPOINTS / "tiny-llama-gptq4-actorder") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def exl2_model():
    """A SentencePiece tokenizer and no template."""
    with exlkit.load(CHECKPOINTS / "tiny-llama-exl2") as loaded:
        yield loaded
