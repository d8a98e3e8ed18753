"""The `jaxq` command. JAX is imported only inside a command, so that help is fast."""

import atexit
import contextlib
import gc
import os
import platform
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import typer

import jaxq
from jaxq.cli.commands import app

_MAX_CACHE_BYTES = 2**29
_GC_THRESHOLD = 100_000  # Allocations between garbage collections.
_CACHE_WARNING = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def _enable_compilation_cache() -> None:
    """Cache compiled programs between commands, separately for each host that shares a home.

    JAX's own size limit is not used: it would also trim a cache that the user's code configures.
    """
    import platformdirs

    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    directory = platformdirs.user_cache_path("jaxq") / platform.node()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    with contextlib.suppress(OSError):  # Another command may be trimming too.
        stats, total_bytes = {path: path.stat() for path in directory.glob("*-cache")}, 0
        for path in sorted(stats, key=lambda path: -stats[path].st_atime):
            if (total_bytes := total_bytes + stats[path].st_size) > _MAX_CACHE_BYTES:
                path.unlink()


def _delete_corrupt_cache_entries(module_name: str) -> bool:
    """Delete the entries of an XLA module that do not decompress. Return whether there were any.

    JAX writes entries in place and never overwrites one, so a kill can leave a truncated entry
    permanently. It warns before it compiles, so the same command then writes the entry again.
    """
    import jax
    from compression import zstd

    has_deleted = False
    for path in Path(jax.config.jax_compilation_cache_dir).glob(f"{module_name}-*-cache"):
        with contextlib.suppress(OSError):  # The cache may be read-only, or shared.
            try:
                zstd.decompress(path.read_bytes())
            except zstd.ZstdError:
                path.unlink(missing_ok=True)
                has_deleted = True
    return has_deleted


def _show_warning(message: Warning | str, *details: object) -> None:
    match = _CACHE_WARNING.match(str(message))
    if not (match and _delete_corrupt_cache_entries(match[1])):
        print(f"warning: {message}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A usage error is reported in one line."""
    if arguments is None:  # This is the entry point, so it may configure the process.
        _enable_compilation_cache()
        # Imports and traces allocate many long-lived objects. Collecting took a fifth of a run.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)  # This skips the collection at exit.
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            return int(app(arguments, prog_name="jaxq", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except Exception as error:
        if hasattr(error, "format_message"):  # A parser error, whose class typer keeps private.
            message, status = error.format_message(), 2
        elif isinstance(error, jaxq.SettingError | jaxq.StatusError | jaxq.StorageError):
            message, status = str(error), 2 if isinstance(error, jaxq.SettingError) else 1
        else:
            raise
        print(f"error: {message}", file=sys.stderr)
        return status
