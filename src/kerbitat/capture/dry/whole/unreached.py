"""The lines of a script that come after the place where it was stopped."""

import ast
import os
from itertools import pairwise

from kerbitat.capture.failures import statements_around

_HARMLESS_CALLS = ("print", "close", "finish", "info", "destroy_process_group")


def unreached_lines(stack: list[tuple[str, int]]) -> list[str]:
    """`train.py:20-31` for what follows the running loop or call, in the user's frames down to the first loop."""
    found = []
    for file, line in reversed(stack):
        around = statements_around(file, line)
        scope = max((i for i, node in enumerate(around) if isinstance(node, ast.Module | ast.FunctionDef)), default=0)
        around = around[scope:]
        loops = [i for i, node in enumerate(around) if isinstance(node, ast.For | ast.While)]
        running = around[: loops[0] + 1] if loops else around
        later = [node for outer, inner in pairwise(running) for node in _after(outer, inner)]
        later = [node for node in later if _may_use_gpu(node)]
        if later:
            first, last = min(node.lineno for node in later), max(node.end_lineno or 0 for node in later)
            found.append(f"{file.removeprefix(os.getcwd() + os.sep)}:{first}" + (f"-{last}" if last > first else ""))
        if loops:  # What that calls has run to its end in earlier turns.
            break
    return list(dict.fromkeys(reversed(found)))


def _after(outer: ast.AST, inner: ast.AST) -> list[ast.stmt]:
    for _, body in ast.iter_fields(outer):
        if isinstance(body, list) and inner in body:
            return body[body.index(inner) + 1 :]
    return []


def _may_use_gpu(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(getattr(function, "attr", getattr(function, "id", "")) not in _HARMLESS_CALLS for function in calls)
