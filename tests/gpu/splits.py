import exlkit

GIB = 1 << 30


def split_in_two(folder, **settings):
    """A gpu_split that leaves the first GPU room for exactly one layer."""
    low, high = 0.0, 4.0
    for _ in range(24):
        middle = (low + high) / 2
        first = exlkit.inspect(folder, gpu_split=[middle, 4], **settings).gpu_plan[0]
        if first.device == 0 and first.layers == 1:
            return [middle, 4]
        low, high = (middle, high) if first.device else (low, middle)
    raise AssertionError("no budget holds one layer")
