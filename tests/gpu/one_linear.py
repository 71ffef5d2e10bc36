"""One linear on a GPU, without a model around it."""

import torch


def bare_gpu(dequantized_values=0):
    from exlkit.backends.exllama.devices import Gpu
    from exlkit.backends.exllama.memory import Scratch

    scratch = Scratch(rows=0, state_width=0, inner_width=0, dequantized_values=dequantized_values)
    return Gpu(0, scratch, weight_bytes=0)


def on_gpu(weights, name):
    """Return a projection alone on the first GPU, as a function, and the bytes that it holds."""
    from exlkit.backends.exllama.devices import working_on
    from exlkit.backends.exllama.loader import WeightLoader
    from exlkit.backends.exllama.placement import Shard
    from exlkit.families.decoder import Projection

    stored = weights.linears[name]
    values = 2 * stored.inputs * stored.outputs
    with working_on([0]):
        gpu = bare_gpu(values)
        before = torch.cuda.memory_allocated(0)
        projection = Projection(name, stored.outputs, stored.inputs)
        (linear,) = WeightLoader(weights, {}).linears(projection, [(gpu, Shard())])
        held = torch.cuda.memory_allocated(0) - before

    def multiply(*inputs):
        with working_on([0]):
            products = [linear(gpu.upload(rows), {}).float().cpu().numpy() for rows in inputs]
            gpu.free()
        return products

    return multiply, held
