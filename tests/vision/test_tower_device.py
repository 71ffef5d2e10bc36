"""The tower as it runs on a GPU. torch's name `cpu:0` takes that path, in FP16, with no GPU."""

import weakref

import pytest
import torch
from helpers import edit_tensors, relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vision_reference import KINDS, Reference, picture

from exlkit.checkpoint.folder import Checkpoint
from exlkit.vision.encoder import ImageEncoder
from exlkit.vision.memory import gpu_bytes

CONTEXT = 256


def encoder_of(folder, device):
    checkpoint = Checkpoint(folder)
    return ImageEncoder(checkpoint, checkpoint.vision, CONTEXT, {}, device)


class PeakMemory(TorchDispatchMode):
    """Counts the bytes of the storages that operations create, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.sizes = {}
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in self.sizes:
                    self.sizes[storage.data_ptr()] = storage.nbytes()
                    weakref.finalize(storage, self.sizes.pop, storage.data_ptr())
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize("kind", KINDS)
def test_half_precision_gives_the_same_rows_within_the_planned_memory(kind, tmp_path, caplog):
    Reference(tmp_path, kind)
    image = picture(128, 128)  # It fills Qwen's context, and takes all of the others' tiles.
    wanted = encoder_of(tmp_path, "cpu").encode(image)
    encoder = encoder_of(tmp_path, "cpu:0")
    weights = sum(tensor.nbytes for tensor in encoder._tower_on("cpu:0")._model.parameters())
    with PeakMemory() as memory:
        found = encoder.encode(image)
    assert weights + memory.peak < gpu_bytes(Checkpoint(tmp_path), {}, CONTEXT)
    assert 0 < relative_error(found.rows, wanted.rows) < 0.003
    assert found.text == wanted.text and "on the CPU" not in caplog.text


def test_an_image_that_overflows_half_precision_is_encoded_on_the_cpu(tmp_path, caplog):
    def enlarge(tensors):
        for name in tensors:
            if "merger.mlp" in name:
                tensors[name] *= 1000

    Reference(tmp_path, "qwen2_vl")
    edit_tensors(tmp_path, enlarge)
    image = picture(40, 30)
    found = encoder_of(tmp_path, "cpu:0").encode(image)
    assert (found.rows == encoder_of(tmp_path, "cpu").encode(image).rows).all()
    assert "overflowed FP16" in caplog.text
