"""Finding what to time in a Python file."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from kerbitat.capture.failures import describe_failure
from kerbitat.capture.script import Script, as_main
from kerbitat.errors import CaptureError, InputError

_MODULE = "kerbitat_benchmarked"
_NOT_CONTENDERS = ("inputs", "reference", "flops", "nbytes", "main")


class Suite(NamedTuple):
    contenders: dict[str, Callable[..., Any]]
    reference: Any
    inputs: Any
    flops: Any
    nbytes: Any


@contextmanager
def opened_suite(path: Path, names: Sequence[str], reference: str | None) -> Iterator[Suite]:
    """The named functions of a file, or else all public ones that it defines. It is imported, not run as a script."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the Python file that defines the functions to time.")
    loader = SourceFileLoader(_MODULE, str(path.resolve()))
    spec = importlib.util.spec_from_loader(_MODULE, loader)
    assert spec is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)  # Triton looks its kernels' source up
    try:
        with as_main(Script(str(path))):
            try:
                exec(loader.source_to_code(loader.get_data(loader.path), loader.path), vars(module))
            except (Exception, SystemExit) as error:
                raise CaptureError(f"{path} failed{describe_failure(error)}. Fix that and run it again.") from error
            yield _suite(path, vars(module), names, reference)
    finally:
        del sys.modules[_MODULE]


def _suite(path: Path, defined: dict[str, Any], names: Sequence[str], reference: str | None) -> Suite:
    own = [
        name
        for name, value in defined.items()
        if inspect.isfunction(value) and value.__module__ == _MODULE and not name.startswith("_")
    ]
    for name in (*names, *filter(None, [reference])):
        if not callable(defined.get(name)):
            raise InputError(f"{path} has no function {name!r}. It has: {', '.join(own) or 'none'}.")
    chosen = names or [name for name in own if name not in _NOT_CONTENDERS]
    if not chosen:
        raise InputError(f"{path} defines no function to time. Define one, or name a callable after the file.")
    optional = map(defined.get, (reference or "reference", "inputs", "flops", "nbytes"))
    return Suite({name: defined[name] for name in chosen}, *optional)
