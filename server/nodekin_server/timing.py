"""Records the duration of each stage of a call, when metrics are enabled."""

from contextvars import ContextVar
from time import perf_counter

# The name and end time of each completed stage of the current call. None disables recording.
stage_ends: ContextVar[list[tuple[str, float]] | None] = ContextVar("stage_ends", default=None)


def end_stage(stage: str) -> None:
    """Records the end of `stage`, which started when the previous stage ended."""
    if (recorded_ends := stage_ends.get()) is not None:
        recorded_ends.append((stage, perf_counter()))
