"""Gets a repository's weights from Hugging Face, or from its cache when the hub does not answer."""

import time
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, ModelInfo, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import filter_repo_objects

from ...errors import InputError

_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference
_SETTINGS_FILES = ("*.json", "*.txt", "*.model")
_TIMEOUT_SECONDS = 10
_PAUSES = (1, 2, 4)  # seconds before each further try, while the hub says that it is busy


def download(name: str, repository: str, revision: str | None) -> Path:
    """Returns the snapshot's folder. `name` is what the user wrote."""
    cached = _cached(repository, revision)
    if cached is not None and cached.name == revision:  # a commit never changes
        return cached
    pauses = iter(_PAUSES)
    while True:
        try:
            return _latest(repository, revision, cached)
        except InputError:
            raise
        except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
            if cached is not None:
                return cached
            pause = next(pauses, None)
            if not _is_busy(error) or pause is None:
                raise InputError(f"'{name}' is not a local path, and {_reason(error, repository, revision)}") from None
            time.sleep(pause)


def _cached(repository: str, revision: str | None) -> Path | None:
    """Returns the cached snapshot that has weights, if there is one."""
    for weights in _WEIGHT_FILES:
        with suppress(LocalEntryNotFoundError):
            wanted = [*_SETTINGS_FILES, weights]
            folder = Path(
                snapshot_download(repository, revision=revision, allow_patterns=wanted, local_files_only=True)
            )
            if any(folder.glob(weights)):
                return folder
    return None


def _latest(repository: str, revision: str | None, cached: Path | None) -> Path:
    """Downloads the revision unless `cached` is complete and current.

    `snapshot_download` has no timeout for its first request, so that request is made here first.
    """
    info = HfApi().model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)
    weights = next((pattern for pattern in _WEIGHT_FILES if _files(info, [pattern])), None)
    if weights is None:
        raise InputError(f"the Hugging Face repository {repository} has no model.safetensors or pytorch_model.bin")
    wanted = [*_SETTINGS_FILES, weights]
    is_current = cached is not None and cached.name == info.sha
    if cached is not None and is_current and all((cached / file).exists() for file in _files(info, wanted)):
        return cached
    return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))


def _files(info: ModelInfo, patterns: list[str]) -> list[str]:
    return list(filter_repo_objects([file.rfilename for file in info.siblings or []], allow_patterns=patterns))


def _is_busy(error: BaseException | None) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    return error is not None and _is_busy(error.__cause__)


def _reason(error: Exception, repository: str, revision: str | None) -> str:
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, GatedRepoError):
        return f"the model is gated: ask for access at https://huggingface.co/{repository}, then {log_in}"
    if isinstance(error, RevisionNotFoundError):
        return f"{repository} has no revision {revision} on Hugging Face"
    if isinstance(error, RepositoryNotFoundError):
        return f"Hugging Face has no such public repository. If it is private, {log_in}"
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return f"Hugging Face did not give it: {cause}"
