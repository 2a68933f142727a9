"""No answer moves unnoticed. After a change that is meant, run `python -m tests.snapshot`."""

import json

import pytest

from tests.snapshot.cases import EXPECTED, cases

CASES = cases()
ON_RECORD = json.loads(EXPECTED.read_text())


def test_every_case_is_on_record():
    assert list(CASES) == list(ON_RECORD)


@pytest.mark.parametrize("name", CASES)
def test_the_answer_is_the_one_on_record(name):
    figures = ON_RECORD[name].items()
    assert CASES[name]() == {key: pytest.approx(old, rel=1e-4) if type(old) is float else old for key, old in figures}
