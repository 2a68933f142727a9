"""Whose fault it is when code fails in a dry run: the code's own, a guessed value's, or kerbitat's."""

import ast
import dis
import os
import traceback
from collections.abc import Iterable, Iterator
from types import TracebackType

from kerbitat.capture.dry.ranks import NEEDS_GPUS
from kerbitat.capture.dry.tape import Guess
from kerbitat.capture.failures import Author, author_of, describe_error, failing_line, failure, statements_around
from kerbitat.errors import CaptureError

# What PyTorch says when it is asked for a real GPU, or for the data of a meta tensor.
_SIGNS_OF_A_LIMIT = (
    "meta tensor", "meta kernel", "'Meta'", "device meta", "meta device", "device: meta", "meta and", "and meta",
    "NVIDIA driver", "with CUDA", "No CUDA GPUs", "CUDA driver", "NCCL", "doesn't have storage",
    "data is not allocated",
)  # fmt: skip
# kerbitat's wrappers pass a call on with *args, or raise the error that PyTorch would.
_PASSING_ON = ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE")
_SET_BY_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_NEEDS_OTHER_RANKS = os.path.join("fsdp", "_optim_utils.py")  # It puts together their parts of a state.
_NEVER_FROM_A_VALUE = (OSError, ImportError, NameError, SyntaxError)
_ON_A_GPU = "record the step with `kerbitat profile` on any GPU"


def explain(error: Exception, guesses: Iterable[Guess]) -> CaptureError:
    line = failing_line(error)
    stopped = f"The dry run stopped{f' at {line}' if line else ''}: {describe_error(error)}\n"
    if isinstance(error, KeyError) and error.args and error.args[0] in _SET_BY_TORCHRUN:
        return failure(stopped + NEEDS_GPUS, error, False)
    if _is_bug(error):
        return failure(f"{stopped}That is a fault in kerbitat, and not in your code. Please report it.", error, False)
    if _is_limit(error):
        advice = f"That is a limit of kerbitat's dry run, which has no real GPU. Work around that line, or {_ON_A_GPU}."
        return failure(stopped + advice, error, False)
    if guess := guess_behind(error, guesses):
        advice = f"It follows from a guess at {guess.line}: {guess.what}.\nWork around that line, or {_ON_A_GPU}."
        return failure(stopped + advice, error)
    return failure(f"{stopped}That error is the code's own. Fix it and run it again.", error)


def may_come_from_replay(error: Exception, guesses: Iterable[Guess]) -> bool:
    return not isinstance(error, _NEVER_FROM_A_VALUE) and guess_behind(error, guesses) is None


def _innermost(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace


def _is_bug(error: Exception) -> bool:
    trace = _innermost(error)
    if trace is None or author_of(trace.tb_frame.f_code.co_filename) is not Author.KERBITAT:
        return False
    instruction = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]]
    is_refusal = (
        isinstance(error, OSError) or type(error) is RuntimeError
    )  # by the system or PyTorch, of the code's call
    return instruction not in _PASSING_ON and not is_refusal


def _is_limit(error: Exception) -> bool:
    if any(
        frame.f_code.co_filename.endswith(_NEEDS_OTHER_RANKS) for frame, _ in traceback.walk_tb(error.__traceback__)
    ):
        return True
    asked_a_stand_in = type(getattr(error, "obj", None)).__module__.startswith("kerbitat.")
    return asked_a_stand_in or (not isinstance(error, OSError) and any(map(str(error).__contains__, _SIGNS_OF_A_LIMIT)))


def guess_behind(error: Exception, guesses: Iterable[Guess]) -> Guess | None:
    """The latest guess that reaches a failing statement, by the names that are assigned from it."""
    if isinstance(error, _NEVER_FROM_A_VALUE):
        return None
    failing = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    failing = [(code, line) for code, line in failing if author_of(code.co_filename) <= Author.LIBRARY]
    for guess in reversed(list(guesses)):
        # Callers' frames are on both stacks. The guess and the failure part ways in the last one that they share.
        guessed_in = dict(reversed(guess.stack))
        shared = [(code, line) for code, line in failing if code in guessed_in]
        if shared:
            code, line = shared[-1]
            same_call = line == guessed_in[code] and (code, line) not in (failing[-1], guess.stack[0])
            if not same_call and _flows(code.co_filename, guessed_in[code], line):
                return guess
    return None


def _flows(file: str, from_line: int, to_line: int) -> bool:
    sources, targets = statements_around(file, from_line), statements_around(file, to_line)
    if len(sources) < 2 or len(targets) < 2:
        return from_line == to_line
    if sources[-1] in targets:  # the same statement, or a test that the failure is under
        return True
    scope = [node for node in sources if isinstance(node, ast.Module | ast.FunctionDef)][-1]
    tainted = _assigned(sources[-1])
    statements = [node for node in ast.walk(scope) if isinstance(node, ast.stmt)]
    while more := {name for node in statements if _read(node) & tainted for name in _assigned(node)} - tainted:
        tainted |= more
    return any(_read(node) & tainted for node in targets)


def _own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """Without the statements in its body."""
    for child in ast.iter_child_nodes(statement):
        if isinstance(child, ast.expr | ast.withitem):
            yield from ast.walk(child)


def _read(statement: ast.AST) -> set[str]:
    return {node.id for node in _own_nodes(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _assigned(statement: ast.AST) -> set[str]:
    """Names that it binds, and containers that it adds to."""
    names = set()
    for node in _own_nodes(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.value, ast.Name):
            is_added_to = getattr(node, "attr", "") in ("append", "extend", "add", "update")
            if is_added_to or isinstance(node.ctx, ast.Store):
                names.add(node.value.id)
    return names - {"self"}
