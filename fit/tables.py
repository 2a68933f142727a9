"""Errors as the tables that the docs show."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

import kerbitat
from fit.cases import HOST_BOUND, MemoryCase, Result
from fit.pages import markdown
from measurements.data import HELD_OUT

_SUITE_TITLES = {
    "hopper": "Training and inference, H100 ↔ H200",
    "modern": "Fine-tuning, diffusion, experts and graphs, H100 ↔ H200",
    "compiled": "Under `torch.compile`, H100 and H200",
    "launch-bound": "Launch-bound steps, H100",
    "assorted": "15 vision, text and speech models, H100 and H200",
    "assorted" + HOST_BOUND: "the same, where the host is the limit",
    "tuning": "Compiled, quantised and fine-tuned models",
    "tuning" + HOST_BOUND: "such models, where the host is the limit",
    HELD_OUT: "Held out, where the GPU is the limit",
    HELD_OUT + HOST_BOUND: "Held out, where the host is the limit",
    "fp32-llm": "fp32 language models on P4 to A100",
    "timm": "Vision models on RTX 3090 to PRO 6000",
    "published": "Mixed-precision training on L40S to B200",
    "published-older": "the same on V100 to H100, with PyTorch 2.0 or older",
    "operators": "Single operators on ten GPUs",
}
_MEMORY_TITLES = {
    "dry-memory": _SUITE_TITLES["hopper"],
    "dry-modern-memory": _SUITE_TITLES["modern"],
    "dry-compiled-memory": _SUITE_TITLES["compiled"],
    "assorted": _SUITE_TITLES["assorted"],
    "tuning": _SUITE_TITLES["tuning"],
    HELD_OUT: "Held out",
}
_ABLATED_SUITES = {"hopper": "H100 ↔ H200", "fp32-llm": "fp32 language", "timm": "Vision", "operators": "Operators"}
_NO_FIGURE = "–"

Average = Callable[[np.ndarray], float]
Cell = float | str


def _in_suites(results: list[Result], suites: Collection[str]) -> list[Result]:
    return [result for result in results if result.case.suite in suites]


def _usual_average(suite: str) -> Average:
    """Published times of single operators have outliers, so those are judged by their median."""
    return np.median if suite == "operators" else np.mean


def _error(predicted_ms: Sequence[float], results: list[Result], average: Average) -> Cell:
    if not results:
        return _NO_FIGURE
    true_ms = [result.case.truth_ms for result in results]
    return 100 * average(np.abs(np.array(predicted_ms) / true_ms - 1))


def _our_error(results: list[Result], average: Average) -> Cell:
    return _error([result.answer.step_ms for result in results], results, average)


def _rival_error(rival: str, results: list[Result], average: Average) -> Cell:
    if not all(rival in result.case.rivals for result in results):
        return _NO_FIGURE
    return _error([result.case.rivals[rival] for result in results], results, average)


def _our_figures(results: list[Result]) -> list[object]:
    """The columns from "Cases" to "Half-width"."""
    is_in_range = [answer.low_ms <= case.truth_ms <= answer.high_ms for case, answer in results]
    half_widths = [(answer.high_ms - answer.low_ms) / 2 / answer.step_ms for _, answer in results]
    return [
        len(results),
        _our_error(results, np.mean),
        _our_error(results, np.median),
        f"{np.mean(is_in_range):.0%}",
        f"±{np.median(half_widths):.0%}",
    ]


def errors_table(left_out: list[Result], shipped: list[Result]) -> str:
    rows = []
    for suite, title in _SUITE_TITLES.items():
        if in_suite := _in_suites(left_out, [suite]):
            rivals = [_rival_error(rival, in_suite, _usual_average(suite)) for rival in ("formula", "peer")]
            seen_error = _our_error(_in_suites(shipped, [suite]), _usual_average(suite))
            rows.append([title, *_our_figures(in_suite), seen_error, *rivals])
    whole_models = _in_suites(left_out, _SUITE_TITLES.keys() - {"operators"})
    rows.append(["All whole models", *_our_figures(whole_models), "", "", ""])
    header = ["Steps", "Cases", "Mean", "Median", "In range", "Half-width", "Shipped", "Formula", "NeuSight"]
    return markdown(header, rows)


def ablations_table(results_by_title: dict[str, list[Result]]) -> str:
    rows = []
    for title, results in results_by_title.items():
        errors = [_our_error(_in_suites(results, [suite]), _usual_average(suite)) for suite in _ABLATED_SUITES]
        rows.append([title, *errors])
    return markdown(["Model", *_ABLATED_SUITES.values()], rows)


def headline_table(traces: list[Result], dry_runs: list[Result], unseen_gpus: list[Result]) -> str:
    rows = []
    for suite, title in _SUITE_TITLES.items():
        if suite != "operators":
            columns = [_in_suites(results, [suite]) for results in (traces, dry_runs, unseen_gpus)]
            if any(columns):
                errors = [_our_error(results, np.mean) for results in columns]
                rows.append([title, *errors, _rival_error("peer", columns[1], np.mean)])
    return markdown(["Steps", "From a trace", "With no GPU", "Nor the target ever measured", "NeuSight"], rows)


def memory_table(cases: list[MemoryCase]) -> str:
    rows = []
    for suite, title in _MEMORY_TITLES.items():
        if own := [case for case in cases if case.suite == suite]:
            predicted = [kerbitat.predict(case.profile, case.gpu.name).peak_memory_bytes for case in own]
            errors = 100 * np.abs(np.array(predicted) / [case.truth_bytes for case in own] - 1)
            rows.append([title, len(own), errors.mean(), np.median(errors), errors.max()])
    return markdown(["Steps", "Cases", "Mean", "Median", "Worst"], rows)
