"""Fits the constants of serving estimates, and publishes their errors: `python -m fit.serving DATA_FOLDER`."""

import json
from pathlib import Path

import numpy as np

from fit import pages
from fit.serving import cases, scores
from fit.serving.constants import GUESSES, Problem
from kerbitat.files import write_atomically
from kerbitat.serving.timing import CONSTANTS_FILE


def main(data: Path) -> None:
    problem = Problem(*cases.load(data, GUESSES))
    constants = problem.fit()
    errors = scores.LogErrors(
        fitted=problem.log_errors(constants),
        family_left_out=problem.left_out(np.array([case.family for case in problem.cases])),
        gpu_left_out=problem.left_out(np.array([case.gpu for case in problem.cases])),
    )
    constants |= scores.ranges(problem.cases, errors)
    write_atomically(CONSTANTS_FILE, json.dumps(constants, indent=1) + "\n")
    pages.write_table("serving", scores.suites_table(problem.cases, errors))
    pages.write_table("serving families", scores.families_table(problem.cases, errors))
