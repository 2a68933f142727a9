"""`kerbitat profile`, on a pretend GPU."""

import json
import os
import sys
import time
from pathlib import Path
from textwrap import dedent

import pytest

import kerbitat

torch = pytest.importorskip("torch")
from tests.live.fakes import attached_to_torch  # noqa: E402

SET_UP = """
import os, sys, torch
from kerbitat.capture.live.cuda import open_cuda
from tests.live.fakes import launch

gpu = open_cuda()
model, critic, x = torch.nn.Linear(8, 8), torch.nn.Linear(8, 1), torch.randn(16, 8)

def train(steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number in range(1, steps + 1):
        launch(f"step_{number}")
        model(x).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def profile_of(fake, cli, tmp_path, monkeypatch):
    """Profiles a script with this body. The result also has the saved `profile` and the `marks` that it launched."""
    monkeypatch.chdir(tmp_path)

    def run(body, *arguments, target=("train.py",), saved="train.kerbitat"):
        Path("train.py").write_text(SET_UP + dedent(body))
        done = cli("profile", *target, *arguments)
        done.profile = kerbitat.load(saved) if os.path.exists(saved) else None
        done.marks = [kernel.name for kernel in done.profile.kernels if kernel.op < 0] if done.profile else None
        assert not attached_to_torch()
        return done

    return run


def test_an_endless_script_is_stopped_once_a_warm_step_is_saved(profile_of):
    done = profile_of(
        "assert __name__ == '__main__' and sys.argv[1:] == ['--lr', '3']; train(10**9)", "--", "--lr", "3"
    )
    assert (done.code, done.marks, done.profile.batch, done.profile.warnings) == (0, ["step_20"], 16, [])
    assert "1.00 ms with no profiler attached" in done.out
    assert "kerbitat predict train.kerbitat" in done.out


def test_a_module_runs_too_and_json_is_all_of_stdout(profile_of):
    done = profile_of("print('epoch 1'); train(99)", "--json", target=("-m", "train"))
    told = json.loads(done.out)
    assert (told["path"], told["events"]["kernels"]) == ("train.kerbitat", done.profile.kernel_count)
    assert "epoch 1" in done.err


def test_the_profile_lands_where_the_command_ran_whatever_the_script_does(profile_of, tmp_path):
    body = """
    os.mkdir("run"); os.chdir("run")
    try:
        train(99)
    except Exception:
        pass
    finally:
        raise OSError("clean-up fails")
    """
    assert profile_of(body).code == 0
    assert (Path.cwd(), (tmp_path / "train.kerbitat").exists()) == (tmp_path, True)


def test_a_step_holds_all_of_an_accumulation(profile_of):
    body = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model(x)
    while True:
        for _ in range(4):
            launch("micro_batch")
            model(x).sum().backward()
        optimizer.step()
    """
    done = profile_of(body)
    assert (done.marks, done.profile.batch) == (["micro_batch"] * 4, 64)
    assert "The batch of 64 is the total of 4 passes" in done.profile.warnings[0]


def test_a_step_holds_both_halves_of_a_gan(profile_of):
    body = """
    making, judging = (torch.optim.SGD(net.parameters(), lr=0.01) for net in (model, critic))
    while True:
        for _ in range(3):
            launch("critic"); critic(x).sum().backward(); judging.step()
        launch("maker"); critic(model(x)).sum().backward(); making.step()
    """
    assert profile_of(body).marks == ["critic"] * 3 + ["maker"]


@pytest.mark.parametrize("extra", ["", "unused = torch.optim.SGD(model.parameters())"])
def test_inference_is_cut_at_the_outermost_modules(profile_of, extra):
    done = profile_of(f"{extra}\nfor _ in range(40):\n    launch('batch'); critic(model(x))")
    assert (done.marks, done.profile.kernel_count) == (["batch"], 3)


def test_training_that_follows_an_evaluation_is_what_is_recorded(profile_of):
    assert profile_of("for _ in range(9):\n    model(x)\ntrain(99)").marks == ["step_20"]


@pytest.mark.skipif(
    not hasattr(torch.cuda.graphs, "register_graph_replay_end_hook"), reason="the other way needs a real graph"
)
def test_a_step_captured_in_a_cuda_graph_is_found_by_its_replays(profile_of):
    body = """
    train(3)
    gpu.capturing = True
    train(1)
    gpu.capturing = False
    for _ in range(99):
        launch("replay")
        torch.cuda.graphs._run_global_hooks(torch.cuda.graphs._global_replay_end_hooks, gpu)
    """
    assert profile_of(body).marks == ["replay"]
    assert not torch.cuda.graphs._global_replay_end_hooks


def test_a_short_script_runs_again_and_its_timing_is_marked_as_rough(profile_of):
    done = profile_of("train(6)")
    assert (done.marks, done.profile.step_ms) == (["step_4"], pytest.approx(1))
    assert "Running it again" in done.err
    assert "median of only 4" in done.profile.warnings[0]


def test_a_script_with_no_loop_is_taken_whole(profile_of):
    done = profile_of("launch('set_up'); model(x)")
    assert (done.marks, done.profile.step_ms) == (["set_up"], None)
    assert "All of train.py is taken as one step" in done.out


def test_a_window_of_a_long_job_is_recorded_and_the_job_goes_on(profile_of):
    body = """
    watched = []
    model.register_forward_hook(lambda *_: watched.append(torch.autograd._profiler_enabled()))
    train(50)
    print([number for number, on in enumerate(watched, 1) if on], len(watched))
    """
    done = profile_of(body, "--window", "30-32", "--keep-running")
    assert done.marks == ["step_30", "step_31", "step_32"]
    assert "[30, 31, 32] 50" in done.out


def test_a_kernels_only_window_never_waits_for_the_gpu_between_steps(profile_of, fake):
    fake.kernel_us = 5000.0  # the GPU falls far behind the host
    done = profile_of("train(19)", "--window", "10-", "--events", "kernels")
    assert fake.now_s == pytest.approx(0.002)  # one wait at each end
    marks = [kernel for kernel in done.profile.kernels if kernel.name.startswith("step")]
    held = [
        [k.name for k in marks if 0 <= k.start_us - step.start_us < step.duration_us] for step in done.profile.steps
    ]
    assert held == [[f"step_{number}"] for number in range(10, 20)]
    assert kerbitat.predict(done.profile, "H200").gpu_busy_ms == pytest.approx(
        done.profile.kernel_sum_ms / 10, rel=0.05
    )


def test_a_window_that_outlasts_the_script_keeps_what_there_was(profile_of):
    done = profile_of("train(5); launch('after')", "--window", "4-9")
    assert done.marks == ["step_4", "step_5"]
    assert "ended after step 5" in done.out


@pytest.mark.parametrize(
    ("options", "marks"),
    [
        (("--kernel", "PART_?"), ["part_a", "part_b", "part_c"]),
        (("--kernel", "part", "--launches", "2-"), ["part_b", "part_c"]),
        (("--region", "att*"), ["part_b"]),
    ],
)
def test_kernels_are_chosen_by_name_launch_or_region(profile_of, options, marks):
    body = """
    while True:
        launch("part_a")
        with torch.profiler.record_function("attention"):
            launch("part_b")
        launch("part_c"); model(x)
    """
    done = profile_of(body, *options)
    assert [kernel.name for kernel in done.profile.kernels] == marks
    assert "kerbitat kernels train.kerbitat" in done.out


def test_a_filter_that_matches_nothing_spares_the_old_profile_and_the_job(profile_of):
    before = profile_of("train(99)").profile
    done = profile_of("train(99); print('finished')", "--kernel", "flash", "--keep-running")
    assert (done.code, done.profile, done.out) == (2, before, "finished\n")
    assert "No kernel's name matches 'flash'" in done.err


def test_each_rank_writes_its_own_file(profile_of, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    done = profile_of("train(99)", "-o", "job.kerbitat", saved="job.rank3.kerbitat")
    assert (done.profile.rank, done.profile.world_size, done.marks) == (3, 8, ["step_20"])


def test_without_profiling_rights_a_timing_is_saved_with_the_remedy(profile_of, fake):
    fake.cupti_result = 35
    done = profile_of("train(99)")
    assert (done.code, done.profile.kernels, done.profile.step_ms) == (0, [], pytest.approx(1))
    assert "ERR_NVGPUCTRPERM" in done.out


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("train(3); 1 / 0", (), f"train.py:{SET_UP.count(chr(10)) + 1} with ZeroDivisionError"),
        ("def (", (), "SyntaxError"),
        ("sys.exit(3)", (), "exited with status 3"),
        ("gpu.used = False; train(99)", (), "never used the GPU"),
        ("train(5)", ("--window", "8"), "ended after 5 steps, before step 8"),
        ("train(5)", ("--window", "4-2"), "not a range of steps"),
        ("train(5)", ("--events", "cpu"), "no event kind 'cpu'"),
        ("train(5)", ("-o", "train.py"), "already uses that file"),
        ("train(5)", ("-o", "missing/out.kerbitat"), "folder does not exist"),
    ],
)
def test_failures_are_explained(profile_of, body, options, message):
    argv = sys.argv[:]
    done = profile_of(body, *options)
    assert (done.code, done.profile, sys.argv) == (2, None, argv)
    assert message in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no script missing.py"),
        (["-m", "no_such.module"], "no module no_such.module"),
        (["python", "train.py"], "Leave `python` out"),
        (["torchrun", "train.py"], "Put the launcher first"),
        ([__file__], "no NVIDIA GPU"),
    ],
)
def test_what_cannot_start_is_refused_in_one_line(no_gpu, cli, arguments, message):
    done = cli("profile", *arguments)
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert message in done.err


def test_a_loader_that_falls_behind_gives_the_mean_step_and_is_the_bound(profile_of, fake, monkeypatch):
    monkeypatch.setattr(fake, "clock", time.perf_counter)
    done = profile_of(
        """
        import time
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 10**6
            def __getitem__(self, index): return time.sleep(0.15) or index
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in torch.utils.data.DataLoader(Slow(), num_workers=3):
            model(x).sum().backward()
            optimizer.step()
        """
    )
    prediction = kerbitat.predict(done.profile, "A100")
    assert (prediction.bound, prediction.loading.workers) == ("data", 3)
    assert prediction.step_ms > 0.9 * 150 / 3  # Two steps in three do not wait, so their median is far less.
