import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace

import pytest


def _has_gpu():
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and not _has_gpu():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """No test sees or changes the GPUs that the user has added."""
    monkeypatch.setenv("KERBITAT_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def in_process(monkeypatch):
    """A command's script runs in this process, where the test's fakes are. It is guarded, but has no sandbox."""
    from kerbitat.capture.guard import Guard
    from kerbitat.capture.process import Channel

    def run_here(task, name, workspace, receive):
        with Guard(workspace) as guard:

            def send(message):
                with guard.redirection.suspended():
                    folder = os.getcwd()
                    os.chdir(workspace.working_folder)
                    try:
                        receive(message)
                    finally:
                        os.chdir(folder)

            return task(Channel(guard, send))

    monkeypatch.setattr("kerbitat.capture.process._run_in_child", run_here)


@pytest.fixture(scope="session")
def data():
    """The folder of measurements that the model is fitted on, which is not part of the repository."""
    folder = os.environ.get("KERBITAT_DATA")
    if not folder:
        pytest.skip("KERBITAT_DATA does not name the data folder")
    return Path(folder)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command line in this process, 80 columns wide. Its result has `code`, `out` and `err`."""
    from kerbitat.cli import run

    def invoke(*arguments):
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    monkeypatch.setenv("COLUMNS", "80")
    return invoke
