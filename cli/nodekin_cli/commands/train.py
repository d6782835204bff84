"""The `train` command."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option

from nodekin_cli.options.devices import DeviceOption
from nodekin_cli.options.groups import expand_option_group
from nodekin_cli.options.tables import TableOptions, add_table_options
from nodekin_cli.options.threads import add_threads_option
from nodekin_cli.output import (
    format_evaluation,
    format_metrics,
    print_status_messages,
    print_to_stderr,
    print_to_stdout,
)
from nodekin_graph.errors import InputError, format_list

if TYPE_CHECKING:
    from nodekin_api.training import TrainingProgress, TrainingResult


@dataclass(frozen=True)
class RecipeOptions:
    """The most common fields of a Recipe. The others can be set in the config file."""

    model: Annotated[
        str | None,
        Option(
            help="sage (default), sage-gcn, sage-pool, sage-lstm, gcn, gat, gatv2; "
            "graphormer, gps; tgn, tgat, snapshot."
        ),
    ] = None
    task: Annotated[
        str | None, Option(help="link (default), walk or label; or graph, for the labels of whole graphs.")
    ] = None
    target_relation: Annotated[
        str | None, Option(metavar="NAME", help="The relation to predict; the others are only input.")
    ] = None
    dim: Annotated[int | None, Option(help="The width of layers and embeddings. Default: 128.")] = None
    layers: Annotated[int | None, Option(help="The number of layers. Default: 2.")] = None
    heads: Annotated[int | None, Option(help="The number of attention heads. Default: 4.")] = None
    encoding: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="degree, random-walk, laplacian or signature. Repeatable."),
    ] = None
    attention: Annotated[
        str | None, Option(help="A transformer's attention: sparse (default), full, linear or coarse.")
    ] = None
    local: Annotated[
        str | None, Option(metavar="MODEL", help="The layer inside gps or snapshot. Default: sage.")
    ] = None
    window: Annotated[
        float | None, Option(metavar="LENGTH", help="The length of a snapshot, in the unit of --time.")
    ] = None
    residual: Annotated[
        bool | None, Option(help="Map a node's own state separately from its neighbors' too. Default: on.")
    ] = None
    normalize: Annotated[bool | None, Option(help="Scale each layer's output to length 1.")] = None
    dropout: Annotated[float | None, Option(help="The dropout rate of each layer's input.")] = None
    attention_dropout: Annotated[float | None, Option(help="The dropout rate of attention. Default: 0.")] = (
        None
    )
    sampler: Annotated[str | None, Option(help="neighbor (default), full or cluster.")] = None
    fanouts: Annotated[
        str | None, Option(metavar="25,10", help="The neighbors to sample at each hop, nearest hop first.")
    ] = None
    parts: Annotated[int | None, Option(help="The number of clusters. Default: one per 250 nodes.")] = None
    parts_per_batch: Annotated[int | None, Option(help="The clusters in each batch. Default: 8.")] = None
    negatives: Annotated[
        int | None, Option(help="The negative samples per step of `link`, or per pair of `walk`.")
    ] = None
    ranker: Annotated[
        bool | None, Option(help="Fit a ranker that orders the candidates of `recommend`. Default: yes.")
    ] = None
    transductive: Annotated[
        bool | None, Option(help="Let training read the test nodes' features and edges, as papers do.")
    ] = None
    epochs: Annotated[int | None, Option(help="The maximum number of epochs.")] = None
    seed: Annotated[int | None, Option(help="The random seed. Default: 0.")] = None
    max_neighbors: Annotated[
        int | None,
        Option(help="The neighbors that a stored node aggregates per relation; 0 for all. Default: 64."),
    ] = None
    batch_size: Annotated[int | None, Option(help="The nodes in each step.")] = None
    learning_rate: Annotated[float | None, Option(help="The optimizer's learning rate.")] = None
    text_model: Annotated[
        str | None, Option(metavar="HUB_ID|DIRECTORY", help="An ONNX sentence model for text columns.")
    ] = None
    spectral_rank: Annotated[
        int | None, Option(help="The width of the known nodes' vectors; 0 for none.")
    ] = None

    def to_keywords(self) -> dict[str, Any]:
        """Returns the options that were given, as keyword arguments of `nodekin_api.train`."""
        keywords = {name: value for name, value in vars(self).items() if value is not None}
        if self.fanouts:  # an invalid element stays a string, which the recipe's validation reports
            fanout_texts = self.fanouts.split(",")
            keywords["fanouts"] = [int(text) if text.strip().isdecimal() else text for text in fanout_texts]
        if self.encoding:
            keywords["encoding"] = _parse_encodings(self.encoding)
        return keywords


def _parse_encodings(option_values: list[str]) -> list[str]:
    from nodekin_graph.model.config import Encoding

    encoding_names = [name.strip() for text in option_values for name in text.split(",") if name != "none"]
    if unknown_names := set(encoding_names) - set(get_args(Encoding)):
        raise InputError(
            f"--encoding must be one of {format_list(get_args(Encoding))}, got {format_list(unknown_names)}; "
            "use --charset for the text encoding of a file"
        )
    return encoding_names


@add_threads_option
@add_table_options
@expand_option_group("recipe", RecipeOptions)
def train_model(
    tables: TableOptions,
    output_directory: Annotated[Path, Option("--out", metavar="MODEL", help="The output directory.")],
    *,
    store: Annotated[
        Path | None, Option(help="Train on this store's current graph, continuing from its model.")
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="With --store, train a new model with its model's recipe.")
    ] = False,
    recipe: RecipeOptions,
    device: DeviceOption = "auto",
    compare: Annotated[bool, Option(help="End with a comparison against the baselines.")] = True,
) -> None:
    """Train a model on tables, export it to ONNX and verify the export. Some defaults depend on the task."""
    from nodekin_api.training import train

    with closing(_ProgressDisplay()) as display, print_status_messages(display.print_status):
        result = train(
            output_directory=output_directory,
            store=store,
            from_scratch=from_scratch,
            device=device,
            compare=compare,
            on_progress=display.update,
            **tables.to_keywords(),
            **recipe.to_keywords(),
        )
    if result.is_clearly_worse:
        print("`nodekin rollout` will reject this model without --force.")
    if compare and not result.is_warm_start:
        _print_validation(result)


def _print_validation(result: TrainingResult) -> None:
    evaluation = result.validation_evaluation
    if result.validation_metrics and not (evaluation and evaluation.k):  # a replay alone has other metrics
        print(f"validation: {format_metrics(result.validation_metrics)}")
    if evaluation:
        print(format_evaluation(evaluation, ["recall"]))
        print("This is a small sample; `nodekin evaluate` runs the full evaluation.")
    elif result.validation_metric_name and not result.validation_metrics:
        print("No validation: there were too few nodes to hold some out, or no epochs.")


class _ProgressDisplay:
    """Shows a progress bar on stderr if it is a terminal, and otherwise prints a line for each epoch."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress

        self._bar = Progress(console=Console(stderr=True), transient=True)
        self._task_id = self._bar.add_task("training", total=None)
        self._last_epoch = 0

    def update(self, progress: TrainingProgress) -> None:
        if not self._last_epoch and progress.epoch > 1:
            print_to_stderr(f"resuming after epoch {progress.epoch - 1}")
        if self._bar.console.is_terminal:
            self._bar.update(
                self._task_id, description=str(progress), completed=progress.step, total=progress.step_count
            )
            self._bar.start()
        elif progress.epoch > self._last_epoch:
            print_to_stderr(str(progress))
        self._last_epoch = progress.epoch

    def print_status(self, text: str) -> None:
        self.close()  # while the bar is shown, rich redirects stdout to stderr
        print_to_stdout(text)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
