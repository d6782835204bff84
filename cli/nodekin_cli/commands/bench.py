"""The `bench` command."""

import json
import math
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nodekin_cli.options.connection import ConnectionOptions, add_connection_options
from nodekin_graph.errors import InputError, UserError

if TYPE_CHECKING:
    from nodekin_api.load_generator import LoadSummary

_DEFAULT_CALLER_COUNTS = (1, 32)


@add_connection_options
def run_benchmark(
    hit_type: Annotated[
        str | None, Option("--type", help="The type to recommend. Default: the first relation's target.")
    ] = None,
    query_type: Annotated[
        str | None, Option("--for", help="The type of the query nodes. Default: the first relation's source.")
    ] = None,
    k: Annotated[int, Option("-k", "--k", min=1, help="The number of hits per query node.")] = 10,
    neighbor_count: Annotated[
        int, Option("--neighbors", min=0, max=1000, help="The number of stored neighbors per query node.")
    ] = 25,
    batch_size: Annotated[int, Option("--batch", min=1, max=2048, help="The query nodes per call.")] = 1,
    caller_counts: Annotated[
        list[int] | None,
        Option(
            "--callers", min=1, help="Concurrent callers that each wait for a reply. Default: 1, then 32."
        ),
    ] = None,
    rates: Annotated[
        list[float] | None,
        Option("--rate", min=1, max=1e6, help="Calls per second, regardless of replies. Repeatable."),
    ] = None,
    stream: Annotated[bool, Option("--stream", help="Send the calls of --callers over one stream.")] = False,
    seconds: Annotated[float, Option(min=0.1, max=3600, help="The duration of each load.")] = 5,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per load.")] = False,
    *,
    connection: ConnectionOptions,
) -> None:
    """Measure a running server's recommendations for unseen nodes. Nothing is stored."""
    from nodekin.client import create_raw_stub
    from nodekin_api.load_generator import send_at_rates, send_from_callers, send_over_stream
    from nodekin_api.load_requests import generate_requests

    if stream and rates:
        raise InputError(f"--stream supports only --callers, but got --rate {rates[0]:g}; omit one of them")
    with connection.open_client() as client:
        requests = generate_requests(
            client, query_type, hit_type, k=k, neighbor_count=neighbor_count, batch_size=batch_size
        )
        call, metadata = create_raw_stub(client, "RecommendEach" if stream else "Recommend")
        for caller_count in caller_counts or (() if rates else _DEFAULT_CALLER_COUNTS):
            outcomes = (send_over_stream if stream else send_from_callers)(
                call, requests, caller_count, seconds, metadata
            )
            load_name = f"{caller_count} waiting on a stream" if stream else f"{caller_count} waiting"
            _print_summary(load_name, outcomes.summarize(seconds), batch_size, as_json)
        for rate in rates or ():
            outcomes = send_at_rates(call, requests, [(rate, seconds)], metadata)
            summary = outcomes.summarize(seconds, scheduled_count=math.ceil(rate * seconds))
            _print_summary(f"{rate:g} a second", summary, batch_size, as_json)


def _print_summary(load_name: str, summary: LoadSummary, batch_size: int, as_json: bool) -> None:
    if not summary.calls_per_second:
        raise UserError(f"no call succeeded under the load {load_name!r}; failures: {summary.failure_counts}")
    nodes_per_second = summary.calls_per_second * batch_size
    if as_json:
        record = {
            "load": load_name,
            "calls_per_second": summary.calls_per_second,
            "nodes_per_second": nodes_per_second,
            "p50_ms": summary.p50_ms,
            "p99_ms": summary.p99_ms,
            "failed": summary.failure_counts,
        }
        print(json.dumps(record), flush=True)
        return
    line = f"{load_name}: p50 {summary.p50_ms:.2f} ms, p99 {summary.p99_ms:.2f} ms"
    line += f", {summary.calls_per_second:,.0f} calls/s"
    if batch_size > 1:
        line += f", {nodes_per_second:,.0f} nodes/s"
    print(
        line,
        *(f"{failure_count:,} {code}" for code, failure_count in summary.failure_counts.items()),
        sep="; ",
        flush=True,
    )
