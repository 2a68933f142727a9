"""A dry run's collectives are those of a real run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kerbitat
from kerbitat.ops.builtin.collectives import COLLECTIVE_PREFIX, whole_buffer_bytes

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def collectives(profile):
    calls = [profile.calls[op.call] for op in profile.ops if op.group >= 0]
    return [[call.name.removeprefix(COLLECTIVE_PREFIX).replace("_", ""), whole_buffer_bytes(call)] for call in calls]


def test_in_order_and_size_against_two_processes(tmp_path):
    from tests.distributed.on_gloo import BUILDERS

    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    commands = [[sys.executable, "-m", "tests.distributed.on_gloo", rank, tmp_path / "store"] for rank in "01"]
    with subprocess.Popen(commands[1], stdout=subprocess.DEVNULL, **options) as other:
        try:
            first = subprocess.run(commands[0], stdout=subprocess.PIPE, timeout=300, check=True, **options)
        finally:
            other.kill()
    real = json.loads(first.stdout.splitlines()[-1])
    assert all(real.values())
    assert {name: collectives(kerbitat.dry_run(build, gpus=2)) for name, build in BUILDERS.items()} == real
