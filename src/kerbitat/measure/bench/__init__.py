"""Timing functions, with the checks that make the figure worth trusting."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

from kerbitat.capture.failures import describe_failure
from kerbitat.capture.live import cuda
from kerbitat.capture.timing.timer import HostTimer
from kerbitat.errors import CaptureError, InputError
from kerbitat.measure.bench import interpreter
from kerbitat.measure.bench.cases import arguments_for, cases_of, required_arguments
from kerbitat.measure.bench.results import Benchmark, Check, Timing
from kerbitat.measure.bench.trials import run_trials
from kerbitat.measure.bench.verdicts import judge
from kerbitat.notices import Notice, NoticeKind, Weight, distinct, texts

__all__ = ["Benchmark", "Check", "Timing", "bench"]

Function = Callable[..., Any]
Amount = float | Callable[..., float] | None

_TIMED_ON_CPU = NoticeKind("timed_on_cpu", Weight.MAJOR, "Timed on the CPU, by the host's clock: {reason}.")
_FAILED_CHECK = NoticeKind("bench_check_failed", Weight.MAJOR, "{subject}, {check}: {detail}")


def bench(
    fn: Function | Mapping[str, Function],
    reference: Any = None,
    *,
    inputs: Any = None,
    shapes: Iterable[Any] | None = None,
    dtypes: Iterable[Any] | None = None,
    cache: str = "cold",
    cuda_graphs: bool = False,
    flops: Amount = None,
    nbytes: Amount = None,
    tolerance: float | None = None,
    seconds: float = 0.2,
) -> Benchmark:
    """Time `fn`, or each function of a mapping from names, on the GPU, or on the CPU if there is none.

    `reference` is a function that gives the right result, or that result. All are called with `inputs`: a tuple, or
    a function `inputs(shape, dtype)` that makes one for each of `shapes` and `dtypes`. With shapes alone they get
    random tensors. `cache` is the state of L2 at each call, "cold" or "warm". `flops` and `nbytes` state the work of
    a call, as numbers or functions of the inputs, where PyTorch's ops do not tell it. `tolerance` is the relative
    error allowed in the result, and `seconds` the time to spend repeating each function.
    """
    contenders = _contenders(fn)
    _check_options(cache, tolerance, seconds)
    cases, first = cases_of(inputs, shapes, dtypes), next(iter(contenders.values()))
    if inputs is None and not cases[0].shapes and all(map(required_arguments, contenders.values())):
        raise InputError(
            f"{next(iter(contenders))} takes arguments. Give its inputs, or a shape, such as 64x32, for random ones."
        )

    timer, notices = _open_timer(seconds, cache == "cold", cuda_graphs)
    told = timer.device
    gpu, about_gpu = cuda.catalogued(told) if told else (None, [])
    notices += about_gpu + interpreter.notices()
    results: list[Timing] = []
    errors: list[BaseException] = []
    for case in cases:
        arguments = arguments_for(case, inputs, first, told is not None)
        work = _amount(flops, arguments, "flops"), _amount(nbytes, arguments, "nbytes")
        trials = run_trials(contenders, arguments, reference, tolerance, timer)
        results += judge(case, trials, timer, gpu, *work)
        notices += [notice for trial in trials if trial.run for notice in trial.run.notices]
        errors = errors or [trial.error for trial in trials if trial.error]
        del arguments, trials  # the next shape may need all the memory

    medians = [timing.median_ms for timing in results if timing.median_ms is not None]
    if not medians:
        hint = cases[0].comma_hint if inputs is None else ""
        raise CaptureError(f"{results[0].name} could not be timed. {results[0].error}{hint}") from errors[0]
    failures = [_describe(timing, check) for timing in results for check in timing.checks if check.status == "failed"]
    return Benchmark(
        median_ms=medians[0],
        gpu=gpu.name if gpu else told.name if told else None,
        cache=cache if told else None,
        cuda_graphs=cuda_graphs and told is not None,
        passed=not failures,
        results=results,
        warnings=texts(distinct(notices + failures)),
    )


def _open_timer(seconds: float, cold: bool, graph: bool) -> tuple[HostTimer, list[Notice]]:
    if reason := cuda.why_no_gpu():
        return HostTimer(seconds), [_TIMED_ON_CPU(reason=reason)]
    from kerbitat.capture.timing.gpu_timer import GpuTimer

    return GpuTimer(cuda.open_cuda(), seconds, cold, graph), []


def _contenders(fn: Any) -> dict[str, Function]:
    name = getattr(fn, "__name__", type(fn).__name__)
    named = dict(fn) if isinstance(fn, Mapping) else {"function" if name.startswith("<") else name: fn}
    if not named or not all(map(callable, named.values())):
        raise InputError("bench takes a function, or a mapping from names to functions. Pass it uncalled.")
    return {str(name): function for name, function in named.items()}


def _check_options(cache: str, tolerance: float | None, seconds: float) -> None:
    if cache not in ("cold", "warm"):
        raise InputError(f"The cache is 'cold' or 'warm', not {cache!r}.")
    if not _is_amount(seconds) or not (tolerance is None or _is_amount(tolerance)):
        raise InputError(f"seconds and tolerance are numbers from 0 up, not {seconds!r} and {tolerance!r}.")


def _is_amount(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _amount(given: Amount, arguments: tuple[Any, ...], name: str) -> float | None:
    try:
        value = given(*arguments) if callable(given) else given
    except Exception as error:
        raise CaptureError(f"{name}() failed{describe_failure(error)}. It is called with the inputs.") from error
    if value is not None and not _is_amount(value):
        raise InputError(f"{name} is a number from 0 up, or a function of the inputs that gives one, not {value!r}.")
    return None if value is None else float(value)


def _describe(timing: Timing, check: Check) -> Notice:
    case = " ".join(filter(None, (timing.shape, timing.dtype)))
    subject = f"{timing.name} ({case})" if case else timing.name
    return _FAILED_CHECK(subject=subject, check=check.name, detail=check.detail)
