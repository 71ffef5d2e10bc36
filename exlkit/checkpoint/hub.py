"""Turns a model's name into a folder, downloading it if need be."""

import os
import re
from contextlib import nullcontext
from pathlib import Path

from exlkit.util.errors import ExlkitError, short_repr

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>.+))?")
_WANTED = ["*.json", "*.jinja", "tokenizer.model"]
# Second copies of the weights, and what else repositories keep in subfolders.
_UNWANTED = ["*/*.json", "*/*.safetensors", "consolidated*", "measurement.json"]


def find_folder(model: str | os.PathLike[str], progress: bool, *, weights: bool = True) -> Path:
    """A folder that exists wins over a hub name spelt the same."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ExlkitError(f"model is {short_repr(model)}, and should be a folder or a hub name.")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path.expanduser raises on ~nobody)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return path
    if os.path.lexists(path):
        raise ExlkitError(f"{path} is not a folder. Name the folder that holds config.json.")
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if name is None:
        raise ExlkitError(
            f"There is no folder {path}. Name one that holds config.json, "
            "or a model on the hub as OWNER/NAME or OWNER/NAME@REVISION."
        )
    return download(name["repository"], name["revision"], progress, weights=weights)


def download(
    repository: str, revision: str | None, progress: bool, *, weights: bool = True
) -> Path:
    """All files come from one commit. The endpoint, proxies and cache are huggingface_hub's."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    wanted = [*_WANTED, "*.safetensors"] if weights else _WANTED
    try:
        with nullcontext() if progress else disable_progress_bars():
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=wanted, ignore_patterns=_UNWANTED
            )
    except errors.RevisionNotFoundError:
        raise ExlkitError(
            f"{repository} has no revision {short_repr(revision)}. {_branches(repository)}"
        ) from None
    except errors.GatedRepoError:
        raise ExlkitError(
            f"{repository} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise ExlkitError(
            f"{repository} is neither a folder here nor a model on the hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from None
    except Exception as error:  # each HTTP library and transport has errors of its own
        raise ExlkitError(
            f"{repository} is not a folder here, and it could not be downloaded: {error}"
        ) from error
    if weights and not any(Path(folder).glob("*.safetensors")):
        raise ExlkitError(
            f"{repository} has no .safetensors weights on {revision or 'its main branch'}. "
            f"EXL2 bitrates are usually branches: name one as {repository}@BRANCH. "
            + _branches(repository)
        )
    return Path(folder)


def _branches(repository: str) -> str:
    from huggingface_hub import list_repo_refs

    try:
        names = sorted(branch.name for branch in list_repo_refs(repository).branches)
    except Exception:  # the list only adds to another error
        return "Its page on the hub lists the branches."
    return f"Its branches are: {', '.join(names)}."
