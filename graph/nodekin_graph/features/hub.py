"""Downloads a model's files from the Hugging Face hub."""

import os
from collections.abc import Sequence
from pathlib import Path

from nodekin_graph.cache_directory import find_cache_directory
from nodekin_graph.errors import InputError, StateError


def download_model(repository: str, patterns: Sequence[str]) -> Path:
    """Returns a directory with every file of one commit of `repository` that matches `patterns`.

    The repository's file list decides which files exist, so a failed request never looks like an absent file.
    """
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    _ensure_hub_home()
    try:
        from huggingface_hub import get_cached_repo_tree, snapshot_download
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
    except ImportError:
        raise StateError(
            f"downloading {repository} requires the huggingface-hub package; run pip install '.[text]'"
        ) from None
    try:
        directory = Path(snapshot_download(repository, allow_patterns=list(patterns)))
        # Without the hub and without a cached file list, snapshot_download also returns a partial snapshot.
        get_cached_repo_tree(repository, revision=directory.name)
    except CachedRepoTreeNotFoundError:
        raise InputError(
            f"the hub did not return the file list of the text model {repository}, so the cached copy may "
            f"be incomplete; retry with access to the hub, or pass the directory {directory}"
        ) from None
    except Exception as error:  # the hub's errors share no base class
        cause = " ".join(str(error.__cause__ or error).split())[:400]
        raise InputError(
            f"the text model {repository} is not a directory, and its download failed: {cause}"
        ) from None
    return directory


def _ensure_hub_home() -> None:
    """Sets $HF_HOME to a private directory if it is unset and its default cannot be created."""
    if "HF_HOME" in os.environ:
        return
    try:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (cache_home / "huggingface").mkdir(parents=True, exist_ok=True)
    except OSError, RuntimeError:
        if directory := find_cache_directory():
            os.environ["HF_HOME"] = str(directory.resolve() / "huggingface")
