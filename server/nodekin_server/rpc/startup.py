"""Opens a store or a model as a servicer, independently of any transport."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from nodekin_graph.errors import StateError
from nodekin_graph.model.directory import Model, is_model
from nodekin_server.rpc.forwarding import ForwardingService, Writer
from nodekin_server.rpc.servicer import ModelService, ReadOnlyService, ReadService, Service, StoreService
from nodekin_server.rpc.settings import DEFAULT_SETTINGS, Settings
from nodekin_server.rpc.warmup import warm_up_reads, warm_up_writes
from nodekin_server.store.follower import Follower
from nodekin_server.store.generations import is_store
from nodekin_server.store.shared_status import SharedStatus
from nodekin_server.store.store import open_store


@contextmanager
def open_servicer(directory: Path, settings: Settings = DEFAULT_SETTINGS) -> Iterator[Service]:
    """Opens the store or model in `directory` and yields its warmed-up servicer. It listens on no port.

    The servicer has a thread-safe method for each RPC, which takes a request message and returns the reply.
    `Export` returns an iterator of replies, and `RecommendEach` takes one request of its stream at a time.
    `status.get_error_status` converts the exceptions that they raise.

    The dispatcher's steps do not apply: API keys, admission control, the limit on message size, and a
    replica's wait for earlier writes (`servicer.store.wait_for`). `settings.auth.read_only` does apply.
    """
    if settings.models and settings.models.is_file():
        raise StateError(f"--models {settings.models} is a file; expected a directory of models")
    servicer: Service
    with ExitStack() as stack:
        if is_store(directory):
            servicer = _open_store_servicer(directory, settings, stack)
            ranking = servicer.store.state.ranking
            warm_up_writes(servicer.schema, ranking.config if ranking else None)
        elif is_model(directory):
            servicer = _open_model_servicer(directory, settings)
        else:
            cause = "it has no store.json or manifest.json" if directory.exists() else "no such directory"
            raise StateError(f"{directory} is neither a store nor a model: {cause}")
        warm_up_reads(servicer)
        yield servicer


def _open_model_servicer(directory: Path, settings: Settings) -> Service:
    if settings.log_url or settings.event_options.retention:
        option = "--log" if settings.log_url else "--retention"
        raise StateError(
            f"{option} requires a store, but {directory} is a model; create a store with `nodekin build`"
        )
    model = Model.open(directory)
    return ModelService(model, settings.device.load_model(model), settings.message_bytes)


def _open_store_servicer(directory: Path, settings: Settings, stack: ExitStack) -> ReadService:
    worker = settings.worker
    shared_status = SharedStatus(worker.shared_status_path if worker else None)
    if worker and not worker.is_writer:
        writer = stack.enter_context(closing(Writer(worker.writer_address)))
        follower = Follower(
            directory.resolve(), settings.device, shared_status, worker.slot, writer.wait_for_position, stack
        )
        return ForwardingService(follower, writer, settings.message_bytes)
    is_read_only = settings.auth.read_only
    store = stack.enter_context(
        open_store(
            directory,
            settings.device,
            settings.checkpoint_seconds,
            shared_status,
            settings.log_url,
            is_read_only,
            settings.event_options,
        )
    )
    if is_read_only:
        return ReadOnlyService(store, settings.message_bytes)
    return StoreService(store, settings.models and settings.models.resolve(), settings.message_bytes)
