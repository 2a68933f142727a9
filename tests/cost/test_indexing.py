"""Gathers, scatters and detection's ops, as a trace shows them, against times measured on an H100."""

import pytest

from kerbitat.cost import BASES, price_calls, work_of
from kerbitat.gpus import find
from kerbitat.ops import Target, lower, parts_of
from kerbitat.record import Tensor, make_call

H100 = find("H100")
EDGES = 2_000_000


def floats(*shape):
    return Tensor(shape, "float32")


def indices(*shape):
    return Tensor(shape, "int64")


def expanded(rows, width):
    return Tensor((rows, width), "int64", (1, 0))


TABLE = floats(200_000, 256)
SCATTER_ADD = make_call("aten::scatter_add_", TABLE, 0, expanded(EDGES, 256), floats(EDGES, 256))
INDEX_ADD = make_call("aten::index_add_", TABLE, 0, indices(EDGES), floats(EDGES, 256), 1)
GATHER = make_call("aten::gather", TABLE, 0, expanded(EDGES, 256), False)
BAG = make_call("aten::_embedding_bag", floats(500_000, 64), indices(655_360), indices(32_768), False, 0)
BAG_BACKWARD = make_call(
    "aten::_embedding_bag_dense_backward", floats(32_768, 64), indices(655_360), None, None, None, 500_000, False, 0
)
REGIONS = floats(3805, 5), 0.25, 7, 7


@pytest.mark.parametrize(
    ("call", "measured_us"),
    [
        (GATHER, 1360),
        (make_call("aten::gather", floats(100_000, 4), 0, expanded(1_600_000, 4), False), 963),
        (SCATTER_ADD, 2335),
        (INDEX_ADD, 3942),
        (make_call("aten::_index_put_impl_", floats(4096, 256, 7, 7), None, floats(3805, 256, 7, 7), False), 236),
        (BAG, 106),
        (BAG_BACKWARD, 804),
        (make_call("torchvision::nms", floats(8656, 4), floats(8656), 0.7), 3560),
        (make_call("torchvision::roi_align", floats(8, 256, 200, 272), *REGIONS, 2), 1088),
        (make_call("torchvision::_roi_align_backward", floats(3805, 256, 7, 7), *REGIONS, 8, 256, 200, 272, 2), 4151),
        (make_call("aten::_softmax", Tensor((64, 4096, 4096), "float16"), -1, False), 3380),
    ],
)
def test_the_time_is_near_the_measured_one(call, measured_us):
    costs = price_calls([call], [H100])
    assert BASES[costs.basis[0]] == "modelled"
    assert costs.time_us[0, 0] == pytest.approx(measured_us, rel=0.2)


def test_faster_dram_hardly_helps_index_add():
    on_h100, on_h200 = price_calls([GATHER, SCATTER_ADD, INDEX_ADD], [H100, find("H200")]).time_us
    assert on_h200 / on_h100 == pytest.approx([0.90, 0.76, 0.94], abs=0.07)  # as in `graph_convolution` on both


def test_every_way_to_select_rows_is_the_same_kernel():
    forms = [
        GATHER,
        make_call("aten::index_select", TABLE, 0, indices(EDGES)),
        make_call("aten::embedding", TABLE, indices(EDGES)),
        make_call("aten::index", TABLE, [indices(EDGES)], outputs=(floats(EDGES, 256),)),
    ]
    (parts,) = {parts_of(call, Target(H100)) for call in forms}
    assert ("row gather", 1.0) in parts[0].features


def test_a_table_is_read_from_dram_again_only_if_it_outgrows_l2():
    small, large = (
        work_of(make_call("aten::embedding", floats(rows, 256), indices(EDGES))).nbytes for rows in (100, 10_000_000)
    )
    written = floats(EDGES, 256).nbytes
    assert small == pytest.approx(written, rel=0.02)
    assert large == pytest.approx(2 * written, rel=0.02)


def test_assigning_through_a_mask_fills_or_finds_its_positions():
    mask = Tensor((200_000,), "bool")
    fill = make_call("aten::index_put_", TABLE, [mask], floats(), False)
    put = make_call("aten::index_put_", TABLE, [mask], floats(10, 256), False)
    assert [step.name for step in lower(fill)] == ["aten::masked_fill_"]
    assert [step.name for step in lower(put)] == ["aten::nonzero", "aten::index_put_"]
    assert work_of(put).nbytes < TABLE.nbytes / 100


def test_softmaxs_backward_first_multiplies_in_a_kernel_of_its_own():
    scores = floats(32, 12, 512, 512)
    assert work_of(make_call("aten::_softmax_backward_data", scores, scores, -1)).nbytes == 6 * scores.nbytes
    assert work_of(make_call("aten::_log_softmax_backward_data", scores, scores, -1)).nbytes == 3 * scores.nbytes
