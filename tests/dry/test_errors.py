"""An error is put down to whoever caused it."""

from pathlib import Path

import pytest

pytest.importorskip("torch")

SET_UP = "import torch\nx = torch.randn(64, 64, device='cuda') @ torch.randn(64, 64, device='cuda')\n"


@pytest.fixture
def stderr_of(cli, in_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(body, *options):
        Path("train.py").write_text(SET_UP + body)
        done = cli("predict", "train.py", "--dry", *options)
        assert (done.code, done.out) == (2, "")
        return " ".join(done.err.split())

    return run


@pytest.mark.parametrize(
    ("body", "kind"),
    [("open('absent.csv')", "FileNotFoundError"), ("x.view(3, 5)", "RuntimeError"), ("x.item; {}['lr']", "KeyError")],
)
def test_the_codes_own_error_comes_with_its_traceback_and_no_advice_on_devices(stderr_of, body, kind):
    said = stderr_of(f"print(x.sum().item())\n{body}")
    assert all(part in said for part in ("Traceback", "line 4", kind, "the code's own"))
    assert not any(part in said for part in ("guess", "real GPU", "kerbitat/capture"))


def test_an_error_that_follows_from_a_guess_names_the_guess(stderr_of):
    said = stderr_of("loss = x.sum().item()\ngap = loss - 1\nprint(1 / gap)")
    assert "stopped at train.py:5: ZeroDivisionError" in said
    assert "follows from a guess at train.py:3: the code reads a tensor's value" in said


def test_a_fault_in_kerbitat_says_so_and_shows_its_traceback_on_request(stderr_of, monkeypatch):
    monkeypatch.setattr("kerbitat.capture.dry.dispatch.RULES", None)
    said = stderr_of("")
    assert "a fault in kerbitat" in said
    assert "Traceback" not in said
    assert "dispatch.py" in stderr_of("", "--traceback")
