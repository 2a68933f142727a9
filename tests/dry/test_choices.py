"""Ops that CUDA takes apart in its own way."""

import pytest

from tests.dry.helpers import calls, record

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("select", "name"),
    [
        (lambda x, index: x[index], "index_put_"),
        (lambda x, index: x.index_select(0, index), "index_add_"),
        (lambda x, index: x.gather(0, index[:, None]), "scatter_add_"),
        (lambda x, index: x.max(0).values, "scatter_"),
    ],
)
def test_a_selections_gradient_is_scattered_in_place(select, name):
    def step():
        x = torch.randn(512, 64, device="cuda", requires_grad=True)
        select(x, torch.arange(8, device="cuda")).sum().backward()

    profile = record(step)
    assert len(calls(profile, name)) == 1
    assert not calls(profile, "clone")


@pytest.mark.parametrize(("dtype", "casts"), [(torch.float16, 0), (torch.bfloat16, 2)])
def test_softmax_itself_widens_only_float16(dtype, casts):
    def step():
        x = torch.randn(512, 64, device="cuda", dtype=dtype, requires_grad=True)
        with torch.autocast("cuda", dtype):
            out = x.softmax(-1)
        out.backward(torch.ones_like(out))
        assert (out.dtype, x.grad.dtype) == (torch.float32, dtype)

    assert len(calls(record(step), "_to_copy")) == casts


@pytest.mark.parametrize(("saved", "runs"), [("flash", 1), ("cudnn", 1), (None, 2)])
def test_a_selective_checkpoint_keeps_attention_under_the_name_of_any_gpus_kernel(saved, runs):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

    kept = [getattr(torch.ops.aten, f"_scaled_dot_product_{saved}_attention").default] if saved else []

    def block(x):
        return torch.nn.functional.scaled_dot_product_attention(x.sin(), x.cos(), x, is_causal=True).square()

    def step():
        x = torch.ones(2, 4, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = checkpoint(
                block, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(kept)
            )
            out.sum().backward()

    attentions = calls(record(step), "scaled_dot_product_attention")
    assert len(attentions) == runs
    assert attentions[0].values[8] == ("flash",)
