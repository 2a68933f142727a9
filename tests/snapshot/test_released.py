"""Profiles as the release at fd5082d saved them: live, from traces, and dry runs, one of them compiled."""

import gzip
import json

import pytest

import kerbitat
from tests.snapshot.cases import ROOT

FILES = sorted((ROOT / "tests" / "released").glob("*.kerbitat"))


def holds(stored, again):
    """Later versions add keys, and items at the end of an event."""
    if isinstance(stored, dict):
        return all(holds(value, again[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(again) >= len(stored) and all(map(holds, stored, again))
    return stored == again


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_released_profile_opens_whole_and_predicts(path, tmp_path):
    profile = kerbitat.load(path)
    profile.save(tmp_path / "again.kerbitat")
    stored, again = (json.loads(gzip.decompress(file.read_bytes())) for file in (path, tmp_path / "again.kerbitat"))
    assert stored.pop("version") == 1
    assert holds(stored, again)
    assert kerbitat.predict(profile, "A100").step_ms > 0
