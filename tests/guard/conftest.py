from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import pytest

from kerbitat.capture.guard import Guard, Protection, workspace_for
from tests.guard.folders import fill

TRAINING = """
import os, sys, torch
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters())
def train(steps):
    for _ in range(steps):
        model(torch.ones(4, 8, device="cuda")).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "work"))
    return tmp_path / "work"


@pytest.fixture
def guarded():
    """Guards this process. It yields a list, which then holds what was said."""

    @contextmanager
    def guard(**options):
        said = []
        with workspace_for(Protection(**options), said.append) as workspace, Guard(workspace) as files:
            files.start()
            yield said

    return guard


@pytest.fixture
def predict(folder, cli):
    """Dry-runs a script with this body as the command does, in a process of its own."""
    pytest.importorskip("torch")

    def run(body, *options):
        script = Path(folder.parent, "train.py")
        script.write_text(TRAINING + dedent(body))
        return cli("predict", script, "--dry", "--to", "A100", *options)

    return run
