"""Weights from the Hugging Face Hub, kept in the cache that timm and other libraries share."""

from contextlib import suppress
from pathlib import Path

from stridewise.models._errors import WeightsError, needs, reason

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"


def snapshot(repo: str) -> Path:
    """A local folder with the repository's weights and, if it has one, its config."""
    return _cached(repo) or _download(repo)


def _cached(repo: str) -> Path | None:
    """Look in the cache by its documented layout.

    The library's own look-up imports its HTTP client, which takes 170 ms against 9 ms for its constants
    (huggingface_hub 2.8 on an AMD EPYC): more than a quarter of a new process's time to a first result.
    """
    with needs("huggingface_hub", "loading weights from the Hugging Face Hub"):
        from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").expanduser()
    try:
        files = folder / "snapshots" / (folder / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return files if (files / WEIGHTS_FILE).is_file() else None


def _download(repo: str) -> Path:
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        # A download retries for over 20 s when there is no answer. This request fails at once.
        get_hf_file_metadata(hf_hub_url(repo, WEIGHTS_FILE), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        with suppress(errors.EntryNotFoundError):  # The config comes first, so cached weights imply it.
            hf_hub_download(repo, CONFIG_FILE)
        return Path(hf_hub_download(repo, WEIGHTS_FILE)).parent
    except Exception as error:  # Which HTTP client raises depends on the library's version.
        raise WeightsError(
            f"cannot download {repo}: {_diagnosis(error)}. A local safetensors file also serves as weights"
        ) from error


def _diagnosis(error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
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
