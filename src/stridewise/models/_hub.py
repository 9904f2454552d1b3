"""Weights from the Hugging Face Hub, kept in the cache that timm and other libraries share."""

from contextlib import suppress
from pathlib import Path

from stridewise.models._errors import WeightsError, needs, reason

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"


def snapshot(repo: str, *, needs_config: bool) -> Path:
    """A local folder with the repository's weights and, if it has one, its config.

    Cached weights do not imply a cached config: timm, for one, fetches its default weights alone. They are
    enough only for a caller that knows the config already.
    """
    return _cached(repo, needs_config) or _download(repo)


def _cached(repo: str, needs_config: bool) -> Path | None:
    """Look in the cache by its documented layout.

    The library's own look-up imports its HTTP client, which takes 170 ms against 9 ms for its constants
    (huggingface_hub 2.8 on an AMD EPYC): more than a quarter of a new process's time to a first result.
    """
    with needs("huggingface_hub", "loading weights from the Hugging Face Hub"):
        from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").expanduser()
    try:
        commit = (folder / "refs" / "main").read_text().strip()
    except OSError:
        return None
    files, absent = folder / "snapshots" / commit, folder / ".no_exist" / commit
    if needs_config and not ((files / CONFIG_FILE).is_file() or (absent / CONFIG_FILE).is_file()):
        return None
    return files if (files / WEIGHTS_FILE).is_file() else None


def _download(repo: str) -> Path:
    from huggingface_hub import errors

    try:
        try:
            config = _fetch(repo, CONFIG_FILE)
        except errors.EntryNotFoundError:
            config = None
        folder = _fetch(repo, WEIGHTS_FILE).parent
    except Exception as error:  # Which HTTP client raises depends on the library's version.
        raise WeightsError(
            f"cannot download {repo}: {_diagnosis(error)}. A local safetensors file also serves as weights"
        ) from error
    if config is not None and config.parent != folder:
        raise WeightsError(f"cannot download {repo}: it changed during the download. Try again")
    return folder


def _fetch(repo: str, name: str) -> Path:
    """Download one file. `EntryNotFoundError` means that the hub itself said there is no such file."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # A download retries for over 20 s when the hub fails. This request fails at once. An absent file is left
    # for the download to find, which records that in the cache.
    with suppress(errors.EntryNotFoundError):
        get_hf_file_metadata(hf_hub_url(repo, name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    try:
        return Path(hf_hub_download(repo, name))
    except errors.LocalEntryNotFoundError as error:  # An EntryNotFoundError too, but for a failed request.
        raise ConnectionError(reason(error.__cause__ or error)) from error


def _diagnosis(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"its {WEIGHTS_FILE} or {CONFIG_FILE} is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.GatedRepoError):
        return "it is gated, and needs a login that has been granted access"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private"
    if isinstance(error, errors.HfHubHTTPError):
        if isinstance(error, errors.EntryNotFoundError):
            return f"it has no {WEIGHTS_FILE}"
        return f"the hub at {constants.ENDPOINT} answered with status {error.response.status_code}"
    if isinstance(error, errors.HFValidationError) or getattr(error, "filename", None):
        return str(error).rstrip(".")  # A malformed name, or a cache that cannot be written.
    return f"the hub at {constants.ENDPOINT} is unreachable ({reason(error)})"
