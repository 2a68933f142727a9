from textwrap import dedent

import pytest

from kerbitat.capture.apart import record_apart
from kerbitat.capture.guard import Protection
from kerbitat.capture.script import Script
from tests.dry.helpers import checked

SET_UP = """\
import itertools, random, time, torch
from torch import nn
from torch.utils.data import DataLoader
model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
def batch(size=4096):
    return torch.ones(size, 4096, device="cuda")
def train(x):
    model(x).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def dry(tmp_path, monkeypatch, in_process):
    """The profile of a guarded script, whose body starts at line 12. `dry.said` has the messages."""
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)

    def run(body, by="auto", watch=None):
        (tmp_path / "train.py").write_text(SET_UP + dedent(body).lstrip("\n"))
        profile = record_apart(Script("train.py"), Protection(), run.said.append, must_be_dry=True, by=by, watch=watch)
        return checked(profile)

    run.said = []
    return run
