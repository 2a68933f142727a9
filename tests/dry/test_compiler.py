"""torch.compile in a dry run follows the compiler's own decisions."""

import pytest

import kerbitat
from kerbitat.cost import work_of
from kerbitat.ops import arguments_of
from kerbitat.ops.builtin.generated import GENERATED
from tests.dry.helpers import busy_ms, calls, memory, mlp, record, training

torch = pytest.importorskip("torch")
nn = torch.nn
ROWS, WIDTH = 4096, 512
NBYTES = 4 * ROWS * WIDTH


def launched(profile):
    return [call for call in calls(profile) if call.name == GENERATED or call.name.endswith("mm")]


def compiled(function, **options):
    def build():
        x, weight = torch.randn(ROWS, WIDTH, device="cuda"), torch.randn(WIDTH, WIDTH, device="cuda")
        fast = torch.compile(function, **options)
        return lambda: fast(x, weight)

    return kerbitat.dry_run(build)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        hidden = 0.5 * hidden * (1 + torch.tanh(0.8 * (hidden + 0.04 * hidden.pow(3))))
        return x + self.down(hidden)


def blocks(count):
    return torch.compile(nn.Sequential(*(Block() for _ in range(count))))


def test_a_chain_is_one_kernel_that_reads_and_writes_once_and_nothing_is_said_to_be_estimated():
    profile = compiled(lambda x, weight: (x.sin() * 2 + x).relu())
    (kernel,) = launched(profile)
    assert work_of(kernel).nbytes == 2 * NBYTES
    assert kerbitat.predict(profile, "H100").warnings == []


def test_a_value_that_is_used_many_times_is_worked_out_once():
    def eighth_power_of_exp(x, weight):
        y = x.exp()
        for _ in range(3):
            y = y * y
        return y

    (kernel,) = map(arguments_of, launched(compiled(eighth_power_of_exp)))
    assert [kernel.value(name) for name in ("loads", "special_functions", "ops")] == [1, 1, 6]


def test_a_product_parts_the_chain():
    kernels = launched(compiled(lambda x, weight: (x.exp().neg() @ weight).tanh() + x))
    assert [kernel.name for kernel in kernels] == [GENERATED, "aten::mm", GENERATED]
    assert [work_of(kernel).nbytes for kernel in kernels[::2]] == [2 * NBYTES, 3 * NBYTES]


def test_a_graph_break_parts_the_chain():
    def broken(x, weight):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    assert len(launched(compiled(broken))) == 2


def test_a_slice_reads_only_its_share():
    (kernel,) = launched(compiled(lambda x, weight: x[: ROWS // 4].sin()))
    assert work_of(kernel).nbytes == 2 * NBYTES / 4


def test_dynamic_shapes_are_priced_at_the_sizes_of_the_call():
    (kernel,) = launched(compiled(lambda x, weight: x.sin() + 1, dynamic=True))
    assert work_of(kernel).nbytes == 2 * NBYTES


def test_reduce_overhead_replays_the_generated_kernels():
    profile = compiled(lambda x, weight: x.sin() @ weight, mode="reduce-overhead")
    assert [op.replayed for op in profile.ops if profile.calls[op.call] in launched(profile)] == [True, True]


def test_repeated_blocks_are_compiled_once_and_each_keeps_its_name(monkeypatch):
    from torch._inductor.graph import GraphLowering

    graphs = []
    codegen = GraphLowering.codegen
    monkeypatch.setattr(GraphLowering, "codegen", lambda graph: graphs.append(graph) or codegen(graph))
    profile = training(lambda: blocks(16), ROWS, WIDTH)
    assert len(graphs) <= 4  # forward and backward, of the first block and of those whose input has a gradient
    products = [op for op in profile.ops if profile.calls[op.call].name.endswith("mm")]
    assert len(products) == 16 * 6
    modules = {op.module for op in products if op.phase == "forward"}
    assert len(modules) == 16 * 2


def test_what_ifs_agree_with_compiling_the_changed_step():
    small = training(lambda: blocks(2), 8, ROWS, WIDTH)
    large = training(lambda: blocks(2), 16, ROWS, WIDTH)
    mixed = training(lambda: blocks(2), 8, ROWS, WIDTH, amp=torch.bfloat16)
    assert kerbitat.predict(small, "H100", batch=16).gpu_busy_ms == pytest.approx(busy_ms(large), rel=0.02)
    assert memory(small, batch=16).peak_bytes == pytest.approx(memory(large).peak_bytes, rel=0.02)
    assert kerbitat.predict(small, "H100", precision="bf16").gpu_busy_ms == pytest.approx(busy_ms(mixed), rel=0.15)
    assert memory(small, precision="bf16").peak_bytes == pytest.approx(memory(mixed).peak_bytes, rel=0.2)


def test_code_that_fails_to_compile_is_estimated_and_named(monkeypatch):
    from torch._inductor.graph import GraphLowering

    def fail(_):
        raise RuntimeError("no lowering")

    monkeypatch.setattr(GraphLowering, "codegen", fail)
    profile = compiled(lambda x, weight: x.sin().cos())
    assert [op.compiled and not op.generated for op in profile.ops] == [True, True]
    assert any("torch.compile failed" in warning and "no lowering" in warning for warning in profile.warnings)


def test_a_compiler_whose_private_names_have_moved_is_estimated_and_said_so(monkeypatch):
    from torch._inductor.runtime.hints import DeviceProperties

    monkeypatch.delattr(DeviceProperties, "create")
    profile = training(lambda: torch.compile(mlp()), 64, 256)
    assert any(op.compiled for op in profile.ops)
    assert not any(op.generated for op in profile.ops)
    assert any("cannot run the compiler" in warning for warning in profile.warnings)


def test_the_compiler_works_on_the_cpu_afterwards():
    compiled(lambda x, weight: x.sin())
    assert torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("compiles", [False, True])
def test_flex_attention_is_priced_by_its_mask(compiles):
    from torch.nn.attention import flex_attention as flex

    def attention_ms(window):
        def build():
            query = torch.randn(4, 16, 4096, 64, device="cuda", dtype=torch.bfloat16)
            mask = flex.create_block_mask(
                lambda b, h, q, k: (q >= k) & (q - k < window), None, None, 4096, 4096, "cuda"
            )
            attend = torch.compile(flex.flex_attention) if compiles else flex.flex_attention
            return lambda: attend(query, query, query, block_mask=mask)

        return busy_ms(kerbitat.dry_run(build))

    ratio = attention_ms(4096) / attention_ms(256)
    # Uncompiled, it works out every score. Compiled, 528 blocks of the causal mask have work, and 93 of the window's.
    assert ratio == pytest.approx(528 / 93 if compiles else 1, rel=0.3)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_quick_estimate_runs_no_compiler(fullgraph):
    fast = torch.compile(lambda x: x.sin().cos(), fullgraph=fullgraph)
    profile = record(lambda: fast(torch.empty(8, 8, device="cuda")), quick_compile=True)
    assert not any(op.generated for op in profile.ops)
    assert any("the compiler was not run" in warning for warning in kerbitat.predict(profile, "H100").warnings)


def test_a_checkpoint_around_attention_runs_it_again_with_the_same_random_numbers():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sin()

    def build():
        x = torch.randn(4, 8, 512, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        fast = torch.compile(lambda x: torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False).sum())
        return lambda: fast(x).backward()

    attention = [call.name for call in calls(kerbitat.dry_run(build)) if "attention" in call.name]
    assert [name.endswith("backward") for name in attention] == [False, False, True]


def test_control_flow_operators_run_their_functions():
    def build():
        x, start = torch.randn(WIDTH, WIDTH, device="cuda"), torch.zeros((), device="cuda")

        def step():
            _, y = torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y @ y), (start, x))
            return torch.cond(start > 0, lambda y: y @ y, lambda y: y.cos(), (y,))

        return step

    names = [call.name for call in calls(kerbitat.dry_run(build))]
    assert (names.count("aten::mm"), names.count("aten::cos")) == (3, 1)


@pytest.mark.parametrize("wrap", [torch.compile, lambda function: function], ids=["compiled", "eager"])
def test_a_mask_that_is_broadcast_along_its_rows_rules_out_the_fused_kernels(wrap):
    def attend(x, mask):
        return nn.functional.scaled_dot_product_attention(x, x, x, mask.expand(4, 1, 512, 512), dropout_p=0.1)

    def names(mask_shape):
        def build():
            x = torch.randn(4, 8, 512, 64, device="cuda", dtype=torch.bfloat16)
            mask, run = torch.ones(mask_shape, dtype=torch.bool, device="cuda"), wrap(attend)
            return lambda: run(x, mask)

        return [call.name for call in calls(kerbitat.dry_run(build))]

    assert names((512, 1)).count("aten::bmm") == 2
    assert "aten::scaled_dot_product_attention" in names((1, 512))
