"""Writes the cross-validated figures into docs/accuracy.md, and draws its plot."""

import io
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fit.cases import Answer, Case
from kerbitat.files import write_atomically

DOCS = Path(__file__).parent.parent / "docs"

_SUITE_TITLES = {
    "hopper": "Training and inference, H100 ↔ H200",
    "fp32-llm": "fp32 language models on P4 to A100",
    "timm": "Vision models on RTX 3090 to PRO 6000",
    "operators": "Single operators on ten GPUs",
}
_WHOLE_MODEL_SUITES = [suite for suite in _SUITE_TITLES if suite != "operators"]
_CHECK_TITLES = {
    "timm infer": "timm inference, four GPUs",
    "timm compiled": "the same under `torch.compile`",
    "timm train": "timm mixed-precision training, RTX 3090",
    "deepbench convolution": "DeepBench's single convolutions, all three passes, V100 and T4",
}
_NO_FIGURE = "–"
_MARKED_TABLE = re.compile(r"(?P<marker><!-- table: (?P<name>.+?) -->\n)(?:\|.*\n)*")

# Chosen, for the plot.
_AXIS_LIMITS_MS = np.array([0.3, 2e4])
_BAND_SHARE = 0.1

Average = Callable[[np.ndarray], float]


class Result(NamedTuple):
    case: Case
    answer: Answer


def publish(
    by_family: list[Result],
    by_gpu: list[Result],
    unfitted: list[Result],
    log_errors_by_dataset: Mapping[str, Sequence[float]],
) -> str:
    """Each table goes between `<!-- table: NAME -->` and the next blank line. Returns them all."""
    traces = _from_source(by_family, "trace")
    dry_runs = _from_source(by_family, "dry run")
    unseen_gpus = _from_source(by_gpu, "trace")

    ablations = {
        "The roofline with guessed constants, anchored to the trace": _from_source(unfitted, "trace"),
        "Fitted on other GPUs only": unseen_gpus,
        "Fitted on the target too: as shipped": traces,
        "As shipped, without the trace's shapes": _from_source(by_family, "trace without shapes"),
        "As shipped, without the trace's times: a dry run": dry_runs,
    }
    tables = {
        "traces": _errors_table(traces),
        "dry runs": _errors_table(dry_runs),
        "unseen GPUs": _errors_table(unseen_gpus),
        "layers": _ablations_table(ablations),
        "checks": _checks_table(log_errors_by_dataset),
    }
    page = (DOCS / "accuracy.md").read_text()
    page = _MARKED_TABLE.sub(lambda found: found["marker"] + tables[found["name"]], page)
    write_atomically(DOCS / "accuracy.md", page.encode())

    panels = {
        "From a trace, family left out": traces,
        "With no GPU, family left out": dry_runs,
        "From a trace, target GPU left out": unseen_gpus,
    }
    write_atomically(DOCS / "accuracy.png", _plot(panels))
    return "\n".join(f"{name}\n{table}" for name, table in tables.items())


def _from_source(results: list[Result], source: str) -> list[Result]:
    return [result for result in results if result.case.source == source]


def _in_suites(results: list[Result], suites: Collection[str]) -> list[Result]:
    return [result for result in results if result.case.suite in suites]


def _usual_average(suite: str) -> Average:
    """Published times of single operators have outliers, so those are judged by their median."""
    return np.median if suite == "operators" else np.mean


def _error(predicted_ms: Sequence[float], results: list[Result], average: Average) -> str:
    if not results:
        return _NO_FIGURE
    true_ms = [result.case.truth_ms for result in results]
    errors = np.abs(np.array(predicted_ms) / true_ms - 1)
    return f"{100 * average(errors):.1f}%"


def _our_error(results: list[Result], average: Average) -> str:
    return _error([result.answer.step_ms for result in results], results, average)


def _rival_error(rival: str, results: list[Result], average: Average) -> str:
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


def _errors_table(results: list[Result]) -> str:
    rows = []
    for suite, title in _SUITE_TITLES.items():
        if in_suite := _in_suites(results, [suite]):
            formula_error = _rival_error("formula", in_suite, _usual_average(suite))
            neusight_error = _rival_error("peer", in_suite, _usual_average(suite))
            rows.append([title, *_our_figures(in_suite), formula_error, neusight_error])
    if whole_models := _in_suites(results, _WHOLE_MODEL_SUITES):
        rows.append(["All whole models", *_our_figures(whole_models), "", ""])
    return _markdown_table(["Steps", "Cases", "Mean", "Median", "In range", "Half-width", "Formula", "NeuSight"], rows)


def _ablations_table(results_by_title: dict[str, list[Result]]) -> str:
    rows = []
    for title, results in results_by_title.items():
        errors = [_our_error(_in_suites(results, [suite]), _usual_average(suite)) for suite in _SUITE_TITLES]
        rows.append([title, *errors])
    return _markdown_table(["Model", "H100 ↔ H200", "fp32 language", "Vision", "Operators (median)"], rows)


def _checks_table(log_errors_by_dataset: Mapping[str, Sequence[float]]) -> str:
    rows = []
    for dataset, title in _CHECK_TITLES.items():
        errors = np.abs(np.expm1(log_errors_by_dataset.get(dataset, [])))
        rows.append([title, len(errors), f"{errors.mean():.1%}", f"{np.median(errors):.1%}"])
    return _markdown_table(["Measurements", "Cases", "Mean", "Median"], rows)


def _markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---"] * len(header)
    lines = [" | ".join(map(str, row)) for row in (header, rule, *rows)]
    return "".join(f"| {line} |\n" for line in lines)


def _plot(results_by_title: dict[str, list[Result]]) -> bytes:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    panels = figure.subplots(1, len(results_by_title), sharey=True)
    for panel, (title, results) in zip(panels, results_by_title.items(), strict=True):
        _draw_panel(panel, title, results)
    panels[0].set_ylabel("Predicted, ms")
    panels[0].legend(fontsize=8, frameon=False, markerscale=2, reverse=True)

    content = io.BytesIO()
    figure.savefig(content, dpi=110, metadata={"Software": None})
    return content.getvalue()


def _draw_panel(panel: Axes, title: str, results: list[Result]) -> None:
    band_low_ms = (1 - _BAND_SHARE) * _AXIS_LIMITS_MS
    band_high_ms = (1 + _BAND_SHARE) * _AXIS_LIMITS_MS
    panel.fill_between(
        _AXIS_LIMITS_MS, band_low_ms, band_high_ms, color="0.85", linewidth=0, label=f"±{_BAND_SHARE:.0%}"
    )

    # The first suite is drawn last, and so on top.
    for number, (suite, label) in reversed(list(enumerate(_SUITE_TITLES.items()))):
        in_suite = _in_suites(results, [suite])
        measured_ms = [result.case.truth_ms for result in in_suite]
        predicted_ms = [result.answer.step_ms for result in in_suite]
        panel.scatter(measured_ms, predicted_ms, s=9, alpha=0.7, linewidths=0, color=f"C{number}", label=label)
    panel.set(
        xscale="log", yscale="log", xlim=_AXIS_LIMITS_MS, ylim=_AXIS_LIMITS_MS, xlabel="Measured, ms", title=title
    )
