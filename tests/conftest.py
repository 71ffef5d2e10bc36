import os
import random

import pytest
from helpers import CHECKPOINTS

import exlkit


def pytest_configure(config):
    if config.getoption("markexpr") != "hub":  # Only `-m hub` may download anything.
        os.environ["HF_HUB_OFFLINE"] = "1"
    if config.getoption("--devices") != "real":  # or the CPU's tests would pick up a GPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption(
        "--devices",
        choices=["pretend", "pretend-flash", "real"],
        default="pretend",
        help="for tests/gpu: two pretend GPUs, the same with a stand-in flash-attn, or real ones",
    )
    parser.addoption(
        "--kernels",
        metavar="MODULE",
        help="for tests/gpu: run the pretend GPUs on this build of exllamav2's own kernels",
    )


@pytest.fixture(autouse=True)
def seeded():
    """exlkit.compat draws its seeds from here."""
    random.seed(0)


@pytest.fixture(scope="session")
def model():
    """A byte-level tokenizer and a ChatML template."""
    with exlkit.load(CHECKPOINTS / "tiny-llama-gptq4-actorder", backend="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def exl2_model():
    """A SentencePiece tokenizer and no template."""
    with exlkit.load(CHECKPOINTS / "tiny-llama-exl2", backend="cpu") as loaded:
        yield loaded
