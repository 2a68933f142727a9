"""What users run into, from the dry run through to the prediction."""

import inspect

import pytest

import kerbitat
from kerbitat.cost import work_of
from kerbitat.simulate.lowering import graph_of
from tests.dry.helpers import busy_ms, calls, memory, mlp, record, training

torch = pytest.importorskip("torch")
nn = torch.nn


@torch.library.custom_op("dry_tests::blur", mutates_args=())
def blur(x: torch.Tensor) -> torch.Tensor:
    raise RuntimeError("needs a GPU")


@torch.library.custom_op("dry_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x[: len(x) // 2].clone()


def next_line():
    return f"test_cases.py:{inspect.currentframe().f_back.f_lineno + 1}"


def test_an_unknown_op_is_named_counted_and_not_free():
    line = next_line()
    profile = record(lambda: [blur(torch.empty(4096, 4096, device="cuda")) for _ in range(3)])
    prediction = kerbitat.predict(profile, "H100")
    about = " ".join(warning for warning in prediction.warnings if "dry_tests::blur" in warning)
    assert line in about
    assert "3 calls" in about
    assert "priced" in about
    assert prediction.gpu_busy_ms > 3 * 0.03


def test_an_op_with_no_meta_kernel_gets_its_shape_from_the_cpu():
    profile = record(lambda: halve(torch.empty(8, 3, device="cuda")).relu())
    assert calls(profile, "relu")[0].tensor(0).shape == (4, 3)
    assert "register_fake" in profile.warnings[0]


def test_a_triton_kernel_is_recorded_by_name():
    triton = pytest.importorskip("triton")

    @triton.autotune([triton.Config({"BLOCK": 128})], key=[])
    @triton.jit
    def double(x, out, BLOCK):
        pass

    def step():
        x = torch.empty(1 << 24, device="cuda")
        double[(1,)](x, torch.empty_like(x))

    prediction = kerbitat.predict(record(step), "H100")
    assert prediction.gpu_busy_ms > 0.03
    assert any("triton::double" in warning for warning in prediction.warnings)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_packed_sequences_cost_their_own_cell_steps(kind):
    def run(lengths):
        def build():
            rnn, x = getattr(nn, kind)(512, 512).cuda(), torch.randn(6, 3, 512, device="cuda")

            def step():
                out, _ = rnn(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False) if lengths else x)
                (nn.utils.rnn.pad_packed_sequence(out)[0] if lengths else out).sum().backward()

            return step

        return kerbitat.dry_run(build)

    padded, packed = run(None), run([4, 6, 2])
    flops = [work_of(calls(profile, "_cudnn_rnn")[0]).flops for profile in (padded, packed)]
    assert flops[1] / flops[0] == pytest.approx(12 / 18)
    assert calls(packed, "_cudnn_rnn_backward")
    assert busy_ms(packed) > 0
    assert packed.warnings == []


@pytest.mark.parametrize(("layers", "bidirectional", "chains"), [(1, False, 1), (4, False, 4), (3, True, 2)])
def test_an_rnns_chains_hide_each_others_gaps(layers, bidirectional, chains):
    def build():
        rnn = nn.LSTM(64, 64, layers, bidirectional=bidirectional, device="cuda")
        x = torch.randn(6, 3, 64, device="cuda")
        return lambda: rnn(x)[0].sum().backward()

    gaps_us = {node.call.name: node.gap_us for node in graph_of(kerbitat.dry_run(build)).nodes}
    assert gaps_us["aten::_cudnn_rnn"] == gaps_us["aten::_cudnn_rnn_backward"] == gaps_us["aten::sum"] / chains


def test_a_value_that_was_assumed_is_reported_with_its_line():
    line = next_line()
    profile = record(lambda: torch.randn(64, 64, device="cuda").sum().item())
    (warning,) = profile.warnings
    assert f"{line}: " in warning
    assert "1.0 was assumed" in warning
    assert any(line in warning for warning in kerbitat.predict(profile, "T4").warnings)


@pytest.mark.parametrize("padded", [False, True])
def test_bert_checks_its_mask_with_no_guess(padded):
    hf = pytest.importorskip("transformers")

    def build():
        model = hf.BertModel(hf.BertConfig(num_hidden_layers=1)).cuda()
        ids, mask = torch.ones(4, 512, dtype=torch.long), torch.ones(4, 512, dtype=torch.long)
        mask[0, 100:] = not padded
        return lambda: model(ids.cuda(), attention_mask=mask.cuda())

    profile = kerbitat.dry_run(build)
    assert (calls(profile, "scaled_dot_product_attention")[0].tensor(3) is not None) == padded
    assert profile.warnings == []


def test_autocast_sets_the_time_and_the_activations():
    full, half = (training(lambda: mlp(2048), 16384, 2048, amp=amp) for amp in (None, torch.bfloat16))
    assert {call.tensor(1).dtype for call in calls(half, "addmm") + calls(half, "mm")} == {"bfloat16"}
    assert busy_ms(half) < busy_ms(full) / 3
    assert memory(half).peak_bytes < 0.7 * memory(full).peak_bytes


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointing_trades_time_for_memory(reentrant):
    from torch.utils.checkpoint import checkpoint_sequential

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint_sequential(list(self), 4, x.requires_grad_(), use_reentrant=reentrant)

    def layers():
        return [nn.Sequential(nn.LayerNorm(1024), block) for block in mlp(1024, 16)]

    plain, saving = (
        training(lambda kind=kind: kind(*layers()), 16384, 1024, amp=torch.bfloat16)
        for kind in (nn.Sequential, Checkpointed)
    )
    assert len(calls(saving, "addmm")) == 16 + 12
    assert {call.tensor(1).dtype for call in calls(saving, "addmm")} == {"bfloat16"}
    assert memory(saving).bytes_by_kind["activations"] < 0.5 * memory(plain).bytes_by_kind["activations"]
    assert busy_ms(saving) > 1.1 * busy_ms(plain)


def test_a_quickly_compiled_model_has_the_same_weights_and_matmuls_and_says_that_fusion_is_estimated():
    eager, compiled = (training(make, 8192, 256, quick_compile=True) for make in (mlp, lambda: torch.compile(mlp())))
    matmuls = [[call for call in calls(profile) if call.name.endswith("mm")] for profile in (eager, compiled)]
    assert matmuls[0] == matmuls[1] != []
    assert memory(compiled).bytes_by_kind["weights"] == memory(eager).bytes_by_kind["weights"]
    assert {op.phase for op in compiled.ops if op.compiled} == {"forward", "backward"}
    assert not any(op.compiled for op in eager.ops)
    assert any("fusion" in warning for warning in kerbitat.predict(compiled, "H100").warnings)
    assert busy_ms(compiled) < busy_ms(eager)


def test_compiled_ops_name_the_storages_that_flow_between_them():
    fused = torch.compile(lambda x: x.sin().view(-1).cos())
    profile = record(lambda: fused(torch.empty(8, 8, device="cuda")).exp(), quick_compile=True)
    sin, view, cos = (op for op in profile.ops if op.compiled)
    assert sin.writes == view.reads == view.writes == cos.reads != cos.writes


@pytest.mark.parametrize("is_quick", [False, True])
def test_compiled_code_does_not_store_values_between_fused_ops(is_quick):
    def peak(wrap):
        def make_model():
            return wrap(nn.Sequential(nn.Linear(256, 256), *[nn.GELU()] * 12))

        return memory(training(make_model, 1 << 18, 256, quick_compile=is_quick))

    assert peak(torch.compile).peak_bytes < 0.4 * peak(lambda model: model).peak_bytes


@pytest.mark.parametrize("shapes", [[(8, 64, 32)] * 3, [(2, 8, 64, 32), (2, 1, 64, 32), (2, 1, 64, 32)]])
def test_attention_that_broadcasts_is_fused_from_2_14(shapes):
    def step():
        inputs = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
        out = torch.nn.functional.scaled_dot_product_attention(*inputs)
        assert out.shape == shapes[0]
        out.sum().backward()

    profile = record(step)
    assert len(calls(profile, "scaled_dot_product_attention")) == (profile.settings.torch_version >= (2, 14))
