"""Lists and downloads the files of a Hugging Face hub repository, and turns each failure into a one-line error.

Its functions import huggingface_hub when they are called, since the import is slow.
"""

import functools
import glob
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from nuqcodec.files.containers import WRITERS

_LOGIN_ADVICE = "log in with `hf auth login` or set HF_TOKEN"


def _describe_failure(error: BaseException, repository: str, revision: str | None, subject: str) -> str:
    """Return the cause of `error` and its remedy. `subject` names what was requested."""
    from huggingface_hub import constants, errors

    is_cache_miss = isinstance(error, errors.LocalEntryNotFoundError)
    if is_cache_miss and error.__cause__:  # the client tries the cache after any failed request
        error = error.__cause__
    url, cause = f"{constants.ENDPOINT}/{repository}", " ".join(str(error).split()) or type(error).__name__
    match error:
        case errors.GatedRepoError():
            return f"{repository} is a gated model: request access at {url}, then {_LOGIN_ADVICE}"
        case errors.RepositoryNotFoundError():
            return (
                f"{repository!r} is not a local path, and the hub has no public model of that name: check the name, "
                f"or for a private model {_LOGIN_ADVICE}"
            )
        case errors.RevisionNotFoundError():
            return f"{repository} has no revision {revision!r}: give one of the branches, tags or commits at {url}"
        case errors.OfflineModeIsEnabled():
            return f"{subject} is not in the hub's cache, and HF_HUB_OFFLINE is set: unset it, or give a local path"
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403):
            return f"the hub denied access to {subject} (HTTP {status}): {_LOGIN_ADVICE}, with a token that can read it"
        case errors.HfHubHTTPError() if error.response.status_code == 404:  # a mirror may not say what is missing
            return f"the hub has no {subject} (HTTP 404): check the name and the revision"
        case _ if is_cache_miss:
            return (
                f"{subject} is not in the hub's cache, and the request to {constants.ENDPOINT} failed ({cause}): "
                "check the network connection and try again, or give a local path"
            )
    return f"the download of {subject} from the hub failed: {cause}"


def _download_snapshot(repository: str, revision: str | None, names: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    has_weights = any(name.endswith(tuple(WRITERS)) for name in names)
    progress_bar: Any = functools.partial(tqdm, disable=None if has_weights else True)  # None: on a terminal only
    patterns = list(map(glob.escape, names))
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, tqdm_class=progress_bar))
    except Exception as error:  # the client's exceptions have no common base
        subject = f"{names[0]} of {repository}" if names else repository + (f" at {revision!r}" if revision else "")
        raise OSError(_describe_failure(error, repository, revision, subject)) from error


def list_repository(repository: str, revision: str | None) -> tuple[Path, list[str]]:
    """Resolve a revision and list its files, without downloading any. If the hub is unreachable, use the cache.

    Args:
        repository: A name like `owner/model`.
        revision: A branch, tag or commit, or None for the main branch.

    Returns:
        The commit's snapshot directory in the cache, and the files' POSIX paths relative to it.

    Raises:
        OSError: The repository or the revision does not exist, or is neither accessible nor cached.
    """
    from logging import ERROR

    from huggingface_hub import errors, get_cached_repo_tree, logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(ERROR)  # an empty download caches the list of files, but warns that no file matched
    try:
        snapshot = _download_snapshot(repository, revision, [])
    finally:
        logging.set_verbosity(verbosity)
    snapshot.mkdir(parents=True, exist_ok=True)
    try:
        return snapshot, [file.path for file in get_cached_repo_tree(repository, revision=snapshot.name)]
    except errors.CachedRepoTreeNotFoundError:  # offline, with a snapshot that another program downloaded
        return snapshot, [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def download_files(repository: str, snapshot: Path, names: Collection[str]) -> None:
    """Download those of the files `names` that are not yet in `snapshot`, the result of `list_repository`.

    Raises:
        OSError: A download failed.
    """
    if missing := sorted(name for name in names if not (snapshot / name).exists()):
        _download_snapshot(repository, snapshot.name, missing)
