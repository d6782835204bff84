"""Generates nodekin/async_client.py from the class Client in nodekin/client.py.

With --check, it writes nothing, and fails if the file is out of date.
"""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

SOURCE_PATH = Path(__file__).resolve().parent / "nodekin" / "client.py"
OUTPUT_PATH = SOURCE_PATH.with_name("async_client.py")
HEADER = '''\
# Generated from client.py by client/generate_async_client.py. Do not edit it; run `make stubs`.
"""The asyncio client."""

from asyncio import sleep
from collections.abc import AsyncIterable, AsyncIterator

from nodekin.async_transport import AsyncGrpcTransport, map_stream
'''
CLASS_SUMMARY = "A connection to a server for asyncio. It is bound to the event loop of its first call."
REPLACED_MODULES = ("time", "nodekin.transport")  # HEADER imports their asynchronous equivalents
REPLACED_EXPRESSIONS = {
    "GrpcTransport": "AsyncGrpcTransport",
    "Transport": "AsyncGrpcTransport",
    "Iterator": "AsyncIterator",
    "Iterable[Node | Ref]": "Iterable[Node | Ref] | AsyncIterable[Node | Ref]",
}
RENAMED_METHODS = {"__enter__": "__aenter__", "__exit__": "__aexit__"}
BLOCKING_FUNCTIONS = {"sleep", "self._transport.send", "self._transport.close"}
STREAM_FUNCTION = "self._transport.stream"


def get_called_functions(node: ast.AST) -> set[str]:
    """Returns the source text of every function that is called within `node`."""
    return {ast.unparse(child.func) for child in ast.walk(node) if isinstance(child, ast.Call)}


def find_blocking_functions(client_class: ast.ClassDef) -> set[str]:
    """Returns BLOCKING_FUNCTIONS, and `self.NAME` for each method that blocks directly or indirectly."""
    methods = [node for node in client_class.body if isinstance(node, ast.FunctionDef)]
    blocking = set(BLOCKING_FUNCTIONS)
    while True:
        callers = {
            f"self.{method.name}"
            for method in methods
            if get_called_functions(method) & {*blocking, STREAM_FUNCTION}
        }
        if callers <= blocking:
            return blocking
        blocking |= callers


class AsyncTransformer(ast.NodeTransformer):
    """Converts blocking methods to coroutines, calls of them to `await`, and stream loops to `async for`."""

    def __init__(self, blocking_functions: set[str]) -> None:
        self._blocking_functions = blocking_functions

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, ast.expr) and (replacement := REPLACED_EXPRESSIONS.get(ast.unparse(node))):
            return ast.parse(replacement, mode="eval").body
        self.generic_visit(node)
        match node:
            case ast.FunctionDef(name) if (
                name in RENAMED_METHODS or f"self.{name}" in self._blocking_functions
            ):
                node.name = RENAMED_METHODS.get(name, name)
                return ast.AsyncFunctionDef(**dict(ast.iter_fields(node)))
            case ast.Call(function) if ast.unparse(function) in self._blocking_functions:
                return ast.Await(node)
            case ast.For(iter=ast.Call(function)) if ast.unparse(function) == STREAM_FUNCTION:
                return ast.AsyncFor(**dict(ast.iter_fields(node)))
        return node


def generate_source() -> str:
    """Returns the formatted content of async_client.py."""
    module = ast.parse(SOURCE_PATH.read_text())
    imports = [
        node
        for node in module.body
        if isinstance(node, ast.Import)
        or (isinstance(node, ast.ImportFrom) and node.module not in REPLACED_MODULES)
    ]
    (client_class,) = [node for node in module.body if isinstance(node, ast.ClassDef)]
    client_class.name = "AsyncClient"
    _, _, parameter_descriptions = ast.get_docstring(client_class, clean=False).partition("\n")
    client_class.body[0] = ast.Expr(ast.Constant(f"{CLASS_SUMMARY}\n{parameter_descriptions}"))
    AsyncTransformer(find_blocking_functions(client_class)).visit(client_class)
    source = HEADER + ast.unparse(ast.fix_missing_locations(ast.Module([*imports, client_class])))
    return run_ruff(["format"], run_ruff(["check", "--fix", "--select", "F401,I"], source))


def run_ruff(arguments: list[str], source: str) -> str:
    """Returns `source` as ruff rewrites it, with the project's settings."""
    command = [sys.executable, "-m", "ruff", *arguments, "--quiet", "--stdin-filename", str(OUTPUT_PATH)]
    return subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    """Writes or checks async_client.py."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if async_client.py is out of date")
    is_check = parser.parse_args().check
    source = generate_source()
    if not is_check:
        OUTPUT_PATH.write_text(source)
    elif OUTPUT_PATH.read_text() != source:
        sys.exit(f"{OUTPUT_PATH} is out of date with {SOURCE_PATH.name}; run `make stubs`")


if __name__ == "__main__":
    main()
