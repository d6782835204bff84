"""The read side of an open store, which the writer process and the other workers have in common."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from nodekin_graph.device import Device, LoadedModel
from nodekin_graph.errors import StateError, UnavailableError
from nodekin_graph.files.checksums import wrap_corruption_errors
from nodekin_server.codec.changes import decode_logged_change
from nodekin_server.state.recall_monitor import RecallMonitor
from nodekin_server.state.refresher import Refresher
from nodekin_server.state.state import StoreState
from nodekin_server.store.generations import Generation
from nodekin_server.store.shared_status import SharedStatus
from nodekin_server.wal.entry import LogEntry


def load_state(
    generation: Generation, device: Device, loaded_models: dict[str, LoadedModel] | None = None
) -> tuple[StoreState, LoadedModel]:
    """Returns the state of `generation`, warmed up and with its log replayed, and its model on `device`.

    If `loaded_models` has the model's id, that back end is reused.
    """
    checkpoint, entries = generation.open()
    model = checkpoint.model
    if loaded_models and model.id in loaded_models:
        loaded_model = loaded_models[model.id].with_assets(model)
    else:
        loaded_model = device.load_model(model)
    state = StoreState(checkpoint, loaded_model.embedder)
    state.warm_up(loaded_model.device)
    with wrap_corruption_errors(generation.log_path):
        state.replay_entries(entries)
    return state, loaded_model


class StoreReader:
    """Holds a store's current state, and the threads that refresh it and monitor its recall."""

    may_lag = False  # Whether the state can lack a write that another process has acknowledged.

    def __init__(
        self,
        directory: Path,
        state: StoreState,
        loaded_model: LoadedModel,
        shared_status: SharedStatus,
        stack: ExitStack,
    ) -> None:
        self.directory = directory
        self.loaded_model = loaded_model
        self.shared_status = shared_status
        self.refresher = Refresher(state)
        # This is called after `shared_status.is_stale` changes.
        self.on_staleness_change: Callable[[], None] = lambda: None
        stack.callback(self.refresher.stop)
        stack.callback(RecallMonitor(lambda: self.refresher.state).stop)

    @property
    def state(self) -> StoreState:
        """The current state. A checkpoint replaces it, so a request should read this property once."""
        if self.refresher.failure:
            raise StateError(self.refresher.failure)
        return self.refresher.state

    @property
    def warning(self) -> str:
        """The most severe current problem with the log or the checkpoints, or an empty string."""
        status = self.shared_status
        return status.stale_reason if status.is_stale else status.log_warning or status.checkpoint_warning

    @property
    def is_log_failing(self) -> bool:
        """Whether a replica cannot use or follow its shared log."""
        return bool(self.shared_status.is_stale or self.shared_status.log_warning)

    def wait_for_position(self, position: int) -> None:
        """Blocks until the logged writes up to `position` are applied. The base class never lags."""

    def wait_for(self, position: int, refreshed_position: int) -> None:
        """Waits until write `position` is applied, and write `refreshed_position` is fully refreshed."""
        self.raise_if_stale()
        self.wait_for_position(max(position, refreshed_position))
        if self.refresher.refreshed_position < refreshed_position:
            self.refresher.flush(refreshed_position)

    def raise_if_stale(
        self, error_type: type[UnavailableError] = UnavailableError, message_suffix: str = ""
    ) -> None:
        """Raises an error on which clients fail over, if this process has stopped following the log."""
        if self.refresher.failure:
            raise error_type(f"the server has failed: {self.refresher.failure}{message_suffix}")
        if self.shared_status.is_stale:
            raise error_type(self.shared_status.stale_reason + message_suffix)

    def stop_background_jobs(self) -> None:
        """Cancels the background jobs at shutdown. The base class has none."""

    def load_generation(self, generation: Generation) -> tuple[StoreState, LoadedModel]:
        """Loads another generation, and reuses the current back end if the model is the same."""
        return load_state(generation, self.loaded_model.device, {self.state.model.id: self.loaded_model})

    def switch_state(self, state: StoreState, loaded_model: LoadedModel) -> None:
        """Makes the results of `load_generation` current. `state` must have every applied write."""
        self.refresher.switch_state(state)
        self.loaded_model = loaded_model

    def apply_entries(self, entries: Iterable[LogEntry]) -> None:
        """Applies logged writes one at a time, so that reads can run between them."""
        for position, action, payload in entries:
            with self.refresher.lock_for_update() as state:
                state.apply_change(decode_logged_change(action, payload, state.graph.schema), position)
