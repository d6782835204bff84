"""Chooses where numba caches compiled functions, so that a read-only installation also runs.

numba executes what it loads from a cache. It is therefore kept, in order of preference, in
$NUMBA_CACHE_DIR, next to the source file, or in a directory that only this user can access.
Without any of these, each process compiles the functions again.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba.core import caching

from nodekin_graph.cache_directory import find_cache_directory


def enable_disk_cache(dispatcher: Any) -> None:
    """Replaces numba's `cache=True`, which raises an error if it finds no writable directory."""
    with suppress(RuntimeError):
        dispatcher._cache = _OptionalCache(dispatcher.py_func)


class _PrivateLocator(caching.InTreeCacheLocator):  # type: ignore[misc]
    """Locates a function's cache in the directory that `find_cache_directory` returns."""

    def __init__(self, function: Callable[..., Any], source_file: str) -> None:
        super().__init__(function, source_file)
        self._subdirectory = self.get_suitable_cache_subpath(source_file)

    def get_cache_path(self) -> str:
        if directory := find_cache_directory():
            return str(directory / self._subdirectory)
        raise PermissionError(
            "no private cache directory can be created under $XDG_CACHE_HOME, ~/.cache or $TMPDIR; "
            "set $NUMBA_CACHE_DIR to a writable directory"
        )


class _CacheImplementation(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (caching.UserProvidedCacheLocator, caching.InTreeCacheLocator, _PrivateLocator)


class _OptionalCache(caching.FunctionCache):  # type: ignore[misc]
    """Treats an I/O error, such as a full disk or another user's unreadable file, as a cache miss."""

    _impl_class = _CacheImplementation

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(signature, target_context)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError:
            # numba writes the index first, so it may now name the data file of an older source version.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()
