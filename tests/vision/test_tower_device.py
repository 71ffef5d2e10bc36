"""The tower as it runs on a GPU. torch's name `cpu:0` takes that path, in FP16, with no GPU."""

import contextlib
import gc
import threading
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
from exlkit.vision.tower import DeviceLimitError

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
    tower, memory = encoder._tower_on("cpu:0"), PeakMemory()
    weights = sum(tensor.nbytes for tensor in tower._model.parameters())
    tower._thread.submit(memory.__enter__).result()  # A mode belongs to one thread.
    found = encoder.encode(image)
    tower._thread.submit(lambda: memory.__exit__(None, None, None)).result()
    assert weights < weights + memory.peak < gpu_bytes(Checkpoint(tmp_path), {}, CONTEXT)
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


def test_the_tower_multiplies_on_one_thread_whichever_threads_bring_images(tmp_path):
    """Each thread would keep a cuBLAS workspace on the GPU."""
    Reference(tmp_path, "qwen2_vl")
    encoder, threads = encoder_of(tmp_path, "cpu:0"), []
    visual = encoder._tower_on("cpu:0")._model.model.visual
    visual.register_forward_hook(lambda *_: threads.append(threading.current_thread()))
    for seed in range(3):
        caller = threading.Thread(target=encoder.encode, args=[picture(16, 16, seed)])
        caller.start()
        caller.join()
    assert len(threads) == 3 and len(set(threads)) == 1
    encoder.close()
    threads[0].join(10)
    assert not threads[0].is_alive()


@pytest.mark.parametrize("status", ["CUBLAS_STATUS_ALLOC_FAILED", "out of memory", "invalid value"])
def test_only_a_lack_of_memory_sends_an_image_to_the_cpu(status, tmp_path, caplog):
    def fail(*_):
        raise RuntimeError(f"CUDA error: {status}")

    Reference(tmp_path, "qwen2_vl")
    encoder = encoder_of(tmp_path, "cpu:0")
    encoder._tower_on("cpu:0")._model.model.visual.register_forward_hook(fail)
    if status == "invalid value":
        with pytest.raises(RuntimeError, match=status):
            encoder.encode(picture(16, 16))
    else:
        assert len(encoder.encode(picture(16, 16)).rows) == 4
        assert "the GPU ran out of memory" in caplog.text


def test_a_pass_that_ran_out_of_memory_is_freed_without_the_garbage_collector(tmp_path):
    def run_out(module, inputs, output):
        outputs.append(weakref.ref(output.pooler_output))
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    Reference(tmp_path, "qwen2_vl")
    tower, outputs = encoder_of(tmp_path, "cpu:0")._tower_on("cpu:0"), []
    tower._model.model.visual.register_forward_hook(run_out)
    gc.disable()
    try:
        with contextlib.suppress(DeviceLimitError):
            tower.encode(picture(16, 16), CONTEXT)
        tower._thread.submit(lambda: None).result()
        assert [output() for output in outputs] == [None]
    finally:
        gc.enable()
