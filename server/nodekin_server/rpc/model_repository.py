"""Opens the models in a server's `--models` directory, which is the only source for a rollout."""

from pathlib import Path

from nodekin_graph.errors import InputError, StateError, format_list, quote_value
from nodekin_graph.model.directory import Model, is_model
from nodekin_graph.model.manifest import MANIFEST_FILE


def open_named_model(models_directory: Path | None, name: str) -> Model:
    """Returns the model in the subdirectory `name` of `models_directory`, which must be a resolved path.

    `name` comes from a caller, so a path that leads out of the directory is rejected.
    """
    if models_directory is None:
        raise StateError(
            f"cannot roll out {quote_value(name)}: the server has no model directory; "
            "start it with --models DIRECTORY"
        )
    # A NUL character or an overlong name would raise an unrelated error in the file system call.
    path = (models_directory / name.replace("\0", "?")[:255]).resolve()
    if not path.is_relative_to(models_directory) or not is_model(path):
        names = sorted(manifest.parent.name for manifest in models_directory.glob(f"*/{MANIFEST_FILE}"))
        raise InputError(
            f"the --models directory holds no model named {quote_value(name)}; it has {format_list(names)}"
        )
    return Model.open(path)
