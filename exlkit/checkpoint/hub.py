"""Turns a model's name into a folder, downloading it if need be.

The endpoint, token, proxies and cache are huggingface_hub's. Its `snapshot_download` is not used
online, because that waits for ever for a hub that accepts the connection and never answers.
"""

import logging
import os
import re
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from exlkit.util.errors import CheckpointError, ExlkitError, short_repr
from exlkit.util.progress import ShowProgress, tracked

# Every file but the weights that exlkit reads from a model's folder.
READ_FILES = (
    "config.json",
    "generation_config.json",
    "quantize_config.json",
    "quant_config.json",
    "adapter_config.json",
    "model.safetensors.index.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
)
# The forms of a vocabulary, in the order of preference. Only the first that is present is read.
VOCABULARY_FILES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
# A model's terms of use, which are named in any case and in either spelling.
LICENCE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "[Nn][Oo][Tt][Ii][Cc][Ee]*", "USE_POLICY*")
# These are never read, but `quantize` carries them over.
_COPIED_FILES = (*LICENCE_FILES, "video_preprocessor_config.json")

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>.+))?")
# How long to wait for the hub when there is a copy in the cache to use instead.
_PATIENCE_SECONDS = 10

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class HubName:
    """A model on the hub. With no revision, it means the main branch."""

    repository: str
    revision: str | None = None


@dataclass(frozen=True, slots=True)
class Listing:
    """The files of one commit on the hub, each with its size in bytes."""

    name: HubName
    commit: str
    sizes: Mapping[str, int]


def find_folder(
    model: str | os.PathLike[str], progress: ShowProgress, *, weights: bool = True
) -> Path:
    """Return the folder of a model, which for a hub name is downloaded, with or without weights."""
    location = locate(model)
    if isinstance(location, Path):
        return location
    return download(location.repository, location.revision, progress, weights=weights)


def locate(model: str | os.PathLike[str]) -> Path | HubName:
    """Tell a folder from a hub name. A folder that exists wins over a hub name spelt the same."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ExlkitError(f"model is {short_repr(model)}, and should be a folder or a hub name.")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises on ~nobody)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return path
    if os.path.lexists(path):
        raise CheckpointError(f"{path} is not a folder. Name the folder that holds config.json.")
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if name is None:
        raise CheckpointError(
            f"There is no folder {path}. Name one that holds config.json, "
            "or a model on the hub as OWNER/NAME or OWNER/NAME@REVISION."
        )
    return HubName(name["repository"], name["revision"])


def download(
    repository: str, revision: str | None, progress: ShowProgress, *, weights: bool = True
) -> Path:
    """Return a folder in the cache with the files of one commit.

    If the hub fails or does not answer, the commit that was last downloaded is used. Raises
    `CheckpointError` if there is none.
    """
    name = HubName(repository, revision)
    cached = cached_folder(name, weights=weights)
    try:
        listing = list_files(name, has_fallback=cached is not None)
        folder = fetch_small_files(listing, first_vocabulary(listing.sizes))
        if weights:
            _fetch_weights(listing, progress)
    except Exception as error:  # Each HTTP library and transport has errors of its own.
        return fall_back(name, cached, error)
    # A download without weights must not hide an earlier commit that has them.
    if weights or cached_folder(name, weights=True) is None:
        _record_commit(name, folder)
    return folder


def fall_back(name: HubName, cached: Path | None, error: Exception) -> Path:
    """Return the cached folder in place of one that the hub failed to give, or else raise."""
    from huggingface_hub import constants

    if isinstance(error, ExlkitError):  # The hub did answer, and what it has is of no use.
        raise error
    if cached is None:
        raise _explain_hub_error(name, error) from error
    if not constants.HF_HUB_OFFLINE:
        _log.warning(
            "Using the cached copy of %s, since the hub failed: %s", name.repository, error
        )
    return cached


def cached_folder(name: HubName, *, weights: bool) -> Path | None:
    """Return the folder of an earlier download, if it has the files that exlkit reads.

    Whether every shard of the weights is there is left to the checks of the checkpoint.
    """
    from huggingface_hub import snapshot_download

    try:
        # Recent versions know the repository's files, and raise if one that matches is missing.
        found = snapshot_download(
            name.repository,
            revision=name.revision,
            allow_patterns=list(READ_FILES),
            local_files_only=True,
        )
    except (OSError, ValueError):
        return None
    folder = Path(found)
    present = [path.name for path in folder.iterdir()]
    if not first_vocabulary(present) and "adapter_config.json" not in present:
        return None
    if weights and not any(map(_is_weights, present)):
        return None
    return folder


def list_files(name: HubName, *, has_fallback: bool) -> Listing:
    """Ask the hub what a revision holds. This waits for at most `HF_HUB_ETAG_TIMEOUT` seconds."""
    from huggingface_hub import constants, model_info

    seconds = constants.HF_HUB_ETAG_TIMEOUT
    if has_fallback:
        seconds = min(seconds, _PATIENCE_SECONDS)
    info = model_info(name.repository, revision=name.revision, timeout=seconds, files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    return Listing(name, str(info.sha), sizes)


def fetch_small_files(listing: Listing, vocabulary: Collection[str]) -> Path:
    """Download the configs, the templates and these vocabulary files, and return their folder."""
    names = [*_matching(listing.sizes, READ_FILES), *vocabulary]
    if not names:
        raise _no_weights(listing.name)
    with _without_progress_bars():
        paths = [_fetch(listing, file) for file in names]
    depth = names[0].count("/")
    return paths[0].parents[depth]


def first_vocabulary(files: Collection[str]) -> tuple[str, ...]:
    """Return the files of the vocabulary that would be read from among these, if there is one."""
    for form in VOCABULARY_FILES:
        if all(file in files for file in form):
            return form
    return ()


def weight_names(listing: Listing) -> list[str]:
    """Return the files that hold a commit's weights, and raise if there are none."""
    names = sorted(filter(_is_weights, listing.sizes))
    if not names:
        raise _no_weights(listing.name)
    return names


def _is_weights(file: str) -> bool:
    """Subfolders hold other things, and Mistral's `consolidated` files are a second copy."""
    return file.endswith(".safetensors") and "/" not in file and not file.startswith("consolidated")


def _explain_hub_error(name: HubName, error: Exception) -> CheckpointError:
    """Return the error to raise for one of huggingface_hub's."""
    from huggingface_hub import errors

    repository = name.repository
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointError(
            f"{repository} has no revision {short_repr(name.revision)}. {_branches(repository)}"
        )
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(
            f"{repository} is gated. Accept its terms on the hub, then run `hf auth login`."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return CheckpointError(
            f"{repository} is neither a folder here nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        )
    return CheckpointError(
        f"{repository} is not a folder here, and it could not be downloaded: {error}"
    )


def _fetch_weights(listing: Listing, progress: ShowProgress) -> None:
    """Download the weights, and then the files that only a converted copy of the model needs."""
    shards = weight_names(listing)
    # huggingface_hub's own bars count bytes. A callback is told of each whole file.
    callback = progress if callable(progress) else False
    with nullcontext() if progress is True else _without_progress_bars():
        for shard in tracked(shards, "Downloading", callback):
            _fetch(listing, shard)
    other_vocabularies = [file for form in VOCABULARY_FILES for file in form]
    with _without_progress_bars():
        for file in _matching(listing.sizes, [*_COPIED_FILES, *other_vocabularies]):
            _fetch(listing, file)


def _fetch(listing: Listing, file: str) -> Path:
    """Download one file. Given a commit, this makes no request for a file that is in the cache."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(listing.name.repository, file, revision=listing.commit))


def _matching(files: Collection[str], patterns: Collection[str]) -> list[str]:
    return [file for file in files if any(fnmatchcase(file, pattern) for pattern in patterns)]


def _record_commit(name: HubName, snapshot: Path) -> None:
    """Point the cache's `refs/REVISION` at a snapshot, which is how it is found offline.

    This comes last, so that a download that was cut short never replaces a whole one.
    """
    commit = snapshot.name
    revision = name.revision or "main"
    if revision == commit:
        return
    reference = snapshot.parent.parent / "refs" / revision
    with suppress(OSError):  # A cache that is read-only still serves what it has.
        if reference.exists() and reference.read_text(encoding="ascii") == commit:
            return
        reference.parent.mkdir(parents=True, exist_ok=True)
        draft = reference.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(commit, encoding="ascii")
        draft.replace(reference)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


def _no_weights(name: HubName) -> CheckpointError:
    return CheckpointError(
        f"{name.repository} has no .safetensors weights on {name.revision or 'its main branch'}. "
        f"EXL2 bitrates are usually branches: name one as {name.repository}@BRANCH. "
        + _branches(name.repository)
    )


def _branches(repository: str) -> str:
    from huggingface_hub import list_repo_refs

    try:
        names = sorted(branch.name for branch in list_repo_refs(repository).branches)
    except Exception:  # The list only adds to another error.
        return "Its page on the hub lists the branches."
    return f"Its branches are: {', '.join(names)}."
