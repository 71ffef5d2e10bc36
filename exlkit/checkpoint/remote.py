"""Opens a model on the hub from its small files and the headers of its weights."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from exlkit.checkpoint import hub
from exlkit.checkpoint.headers import Entry, entries_of
from exlkit.checkpoint.tensors import Tensors, indexed_files
from exlkit.util.errors import CheckpointError

# A larger vocabulary is left out, or taken in a smaller form, so that inspecting stays quick.
_MAX_VOCABULARY_BYTES = 20_000_000
_PARALLEL_REQUESTS = 8


def fetch_headers(name: hub.HubName) -> tuple[Path, Tensors | None]:
    """Return the folder of a model's small files, and its tensors without their values.

    The tensors are None where the folder turns out to have the weights, from an earlier download.
    """
    cached = hub.cached_folder(name, weights=True)
    try:
        listing = hub.list_files(name, has_fallback=cached is not None)
        folder = hub.fetch_small_files(listing, _small_vocabulary(listing))
        shards = _shards(listing, folder)
        if all(path.exists() for path in shards):
            return hub.fetch_small_files(listing, hub.first_vocabulary(listing.sizes)), None
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            headers = list(pool.map(partial(_fetch_header, listing), shards))
    except Exception as error:  # Each HTTP library and transport has errors of its own.
        return hub.fall_back(name, cached, error), None
    return folder, Tensors.without_values(folder, headers)


def _small_vocabulary(listing: hub.Listing) -> tuple[str, ...]:
    small = [file for file, size in listing.sizes.items() if size <= _MAX_VOCABULARY_BYTES]
    return hub.first_vocabulary(small)


def _shards(listing: hub.Listing, folder: Path) -> list[Path]:
    """Return the files that a load would read, at the paths that they would be downloaded to."""
    present = [folder / file for file in hub.weight_names(listing)]
    indexed = indexed_files(folder)
    # Converters copy the source model's index, which then names none of the files here.
    if not set(indexed) & set(present):
        return present
    missing = [path.name for path in indexed if path not in present]
    if missing:
        raise CheckpointError(
            f"{listing.name.repository} lacks {', '.join(missing[:20])}, which its index lists. "
            "Its upload may be unfinished."
        )
    return indexed


def _fetch_header(listing: hub.Listing, path: Path) -> dict[str, Entry]:
    from huggingface_hub import parse_safetensors_file_metadata

    repository = listing.name.repository
    metadata = parse_safetensors_file_metadata(repository, path.name, revision=listing.commit)
    header = {
        name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
        for name, tensor in metadata.tensors.items()
    }
    return entries_of(path, header, data_start=0)
