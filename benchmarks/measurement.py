"""Times functions, and prints the results as Markdown tables."""

import time
from statistics import fmean, pstdev

import numpy as np


def time_call(function, *arguments):
    """Returns the seconds that one call of `function` takes."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def time_calls(function, inputs):
    """Calls `function` once with each input, and returns an array of the durations in seconds."""
    durations = []
    for value in inputs:
        start = time.perf_counter()
        function(value)
        durations.append(time.perf_counter() - start)
    return np.array(durations)


def measure_median(function, inputs):
    """Returns the median seconds per call of `function` over `inputs`, after one warm-up call."""
    function(inputs[0])
    return float(np.median(time_calls(function, inputs)))


def measure_interleaved_medians(functions, inputs, round_count=10, before_each=lambda: None):
    """Returns the median seconds per call of each function over `inputs`.

    The functions alternate in `round_count` rounds, so that background load affects all of them alike.
    `before_each` is called, untimed, before each function's part of each round.
    """
    durations_by_function = [[] for _ in functions]
    for round_index in range(round_count):
        for function, durations in zip(functions, durations_by_function):
            before_each()
            durations.append(time_calls(function, inputs[round_index::round_count]))
    return [float(np.median(np.concatenate(durations))) for durations in durations_by_function]


def print_row(*cells):
    """Prints one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title, *columns):
    """Prints the title and the header of a Markdown table."""
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def format_microseconds(seconds):
    """Formats a duration in microseconds, with one decimal if it is below 100."""
    decimal_count = 1 if seconds < 1e-4 else 0
    return f"{seconds * 1e6:,.{decimal_count}f} us"


def format_megabytes(byte_count):
    """Formats a size in whole megabytes."""
    return f"{byte_count / 1e6:,.0f} MB"


def format_percentages(fractions):
    """Formats the mean and the population standard deviation of `fractions`, in percent."""
    return f"{100 * fmean(fractions):.1f} ± {100 * pstdev(fractions):.1f}"
