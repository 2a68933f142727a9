"""When the host stops for the GPU, and what a copy to or from it takes."""

import pytest

import kerbitat
from tests.simulate.building import SOURCE, Trace, mm

MIB = 1 << 20


def test_a_cuda_graph_takes_the_hosts_other_work_once():
    profile = Trace().launch(5, mm(), host_us=20_000).launch(1000, mm(), times=10).sync().profile()
    plain = kerbitat.predict(profile, SOURCE)
    assert kerbitat.predict(profile, SOURCE, cuda_graphs=True).step_ms == pytest.approx(plain.step_ms, rel=0.02)
