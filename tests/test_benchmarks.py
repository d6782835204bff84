"""Checks that the benchmarks, which are too slow to run in the tests, still import."""

import inspect
import pkgutil
from importlib import import_module

import pytest

import benchmarks
from benchmarks.__main__ import BENCHMARKS, build_parser, load_benchmark

PEER_ONLY_MODULES = {"pyg_server"}  # it imports pyg-lib, which only the peer environment has
MODULE_NAMES = sorted(
    {module.name for module in pkgutil.iter_modules(benchmarks.__path__)} - PEER_ONLY_MODULES
)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_module_imports_and_has_a_docstring(module_name):
    assert import_module(f"benchmarks.{module_name}").__doc__


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_name_resolves_to_a_function_of_the_options(name):
    options = build_parser().parse_args([name])
    assert inspect.signature(load_benchmark(name)).bind(options).arguments == {"options": options}
