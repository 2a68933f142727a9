import os
import sys

import pytest

import kerbitat
from kerbitat.notices import texts


@pytest.fixture
def saved(tmp_path):
    """Writes bytes to a file whose name tells nothing, and gives its path."""

    def write(content, name="recording"):
        path = tmp_path / name
        path.write_bytes(content)
        return path

    return write


@pytest.fixture
def load(saved):
    def read(content, *arguments, **options):
        path = saved(content)
        profile = kerbitat.load(path, *arguments, **options)
        if profile.name == path.name:  # A saved profile keeps its own name, and may have no notices.
            assert profile.warnings == texts(profile.notices)
        return profile

    return read


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """Hides Nsight's tools, and gives a function that installs a stand-in for one, written in Python."""
    if os.name != "posix":
        pytest.skip("the stand-ins are scripts")
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr("kerbitat.readers.nsight.reports.TOOLKIT_BIN", str(folder))

    def install(name, code):
        (folder / name).write_text(f"#!{sys.executable}\nimport sys\n{code}\n")
        (folder / name).chmod(0o755)

    return install
