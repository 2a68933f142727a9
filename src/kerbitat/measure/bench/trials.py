"""Running the contenders on one set of inputs, and keeping all that the checks need."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec import Struct

from kerbitat.capture.failures import describe_failure
from kerbitat.capture.timing import values
from kerbitat.capture.timing.timer import HostTimer, Run
from kerbitat.errors import CaptureError
from kerbitat.measure.bench import interpreter
from kerbitat.measure.bench.outputs import compare_outputs
from kerbitat.measure.bench.results import Check
from kerbitat.record import Tensor


class Trial(Struct, kw_only=True):
    """One contender on one set of inputs. It has an `error` or a `run`."""

    name: str
    error: BaseException | None = None
    run: Run | None = None
    first_call_ms: float | None = None
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    operand_bytes: int = 0  # of its arguments and result; 0 for a function that takes no arguments
    correctness: Check | None = None

    @property
    def failure(self) -> str:
        assert self.error is not None
        if isinstance(self.error, CaptureError):
            return f"{self.error}."
        return f"It failed{describe_failure(self.error)}.{interpreter.advice(self.error)}"


def run_trials(
    contenders: Mapping[str, Callable[..., Any]],
    arguments: tuple[Any, ...],
    reference: Any,
    tolerance: float | None,
    timer: HostTimer,
) -> list[Trial]:
    restore, inputs = values.restorer(arguments), values.kinds(arguments)
    # Every result is kept until the end. A freed one would be handed to the next contender's torch.empty(), which
    # would then hold the right answer without computing it.
    kept = [_call_reference(reference, arguments, timer)]
    expected = None if reference is None else values.snapshot(kept[0])
    trials = []
    for name, contender in contenders.items():
        trial, function = Trial(name=name, inputs=inputs), partial(contender, *arguments)
        restore()
        try:
            with values.seeded():
                output, trial.first_call_ms = timer.call(function)
            kept.append(output)
            trial.outputs = values.kinds(output)
            trial.operand_bytes = values.distinct_bytes(arguments, output) if inputs else 0
            if expected is not None:
                trial.correctness = compare_outputs(values.snapshot(output), expected, inputs, tolerance)
            trial.run = timer.measure(function)
        except (Exception, SystemExit) as error:
            trial.error = error
            _check_gpu_survived(trial, timer)
        trials.append(trial)
    restore()
    return trials


def _check_gpu_survived(trial: Trial, timer: HostTimer) -> None:
    try:
        timer.synchronize()
    except RuntimeError as error:  # after an illegal address, every CUDA call of the process fails
        raise CaptureError(
            f"{trial.name} left the GPU unusable in this process. {trial.failure} Fix it, or leave it out."
        ) from error


def _call_reference(reference: Any, arguments: tuple[Any, ...], timer: HostTimer) -> Any:
    if not callable(reference):
        return reference
    try:
        with values.seeded():
            return timer.call(partial(reference, *arguments))[0]
    except Exception as error:
        advice = interpreter.advice(error) or " Fix it, or leave it out."
        raise CaptureError(f"The reference failed{describe_failure(error)}.{advice}") from error
