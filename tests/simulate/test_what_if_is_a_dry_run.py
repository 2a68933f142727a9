"""A what-if gives what a fresh dry run at that batch or precision gives."""

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import kerbitat
from tests.simulate.small_models import KINDS, Recipe, dry_run_of, nn, torch

TOLERANCE = 0.03
PYTHON_CALL_US = 0.7  # a little more than is fitted

recipes = st.builds(
    Recipe,
    kind=st.sampled_from(sorted(KINDS)),
    width=st.sampled_from([256, 512, 768]),
    length=st.sampled_from([32, 64, 100, 256]),
    trains=st.booleans(),
    optimizer=st.sampled_from(["AdamW", "SGD"]),
    micro_batches=st.just(1),
)
batches = st.sampled_from([2, 3, 8, 16, 48, 64])
precisions = st.sampled_from(["fp32", "bf16", "fp16"])
gpus = st.sampled_from(["H100", "A100", "RTX 4090", "T4"])
seeded = settings(
    derandomize=True, max_examples=20, deadline=None, database=None, phases=[Phase.explicit, Phase.generate]
)


def python_ms(profile):
    return PYTHON_CALL_US / 1e3 * sum(op.python_calls for op in profile.ops)


def assert_alike(asked, run, unseen_ms=0.0):
    assert asked.step_ms == pytest.approx(run.step_ms, abs=TOLERANCE * run.step_ms + unseen_ms)
    for figure in ("gpu_busy_ms", "peak_memory_bytes"):
        assert getattr(asked, figure) == pytest.approx(getattr(run, figure), rel=TOLERANCE), figure


@seeded
@given(recipes, batches, batches, precisions, gpus)
@example(Recipe("rms_norm"), 6, 48, "fp32", "A100")
@example(Recipe("mlp", width=512, length=64), 8, 64, "bf16", "A100")  # Its activations are shaped like its weights.
@example(Recipe("batch_norm"), 64, 16, "fp16", "A100")  # It has as many channels as samples.
@example(Recipe("unfused", micro_batches=4), 8, 64, "bf16", "A100")
def test_at_another_batch(recipe, recorded, wanted, precision, gpu):
    asked = kerbitat.predict(dry_run_of(recipe, recorded, precision), gpu, batch=wanted)
    assert_alike(asked, kerbitat.predict(dry_run_of(recipe, wanted, precision), gpu))


@seeded
@given(recipes, st.permutations(["fp32", "bf16", "fp16"]), batches, batches, gpus)
@example(Recipe("encoder"), ["fp32", "bf16"], 16, 16, "A100")
@example(Recipe("encoder"), ["bf16", "fp32"], 16, 64, "A100")
@example(Recipe("checkpointed"), ["fp32", "bf16"], 16, 16, "A100")
@example(Recipe("rms_norm", micro_batches=4), ["fp32", "bf16"], 64, 64, "A100")
def test_in_another_precision_at_any_batch(recipe, precisions, recorded_batch, batch, gpu):
    recorded, wanted = precisions[:2]
    before, after = dry_run_of(recipe, recorded_batch, recorded), dry_run_of(recipe, batch, wanted)
    asked = kerbitat.predict(before, gpu, precision=wanted, batch=batch)
    # A what-if lacks the Python that enters and leaves autocast.
    assert_alike(asked, kerbitat.predict(after, gpu), unseen_ms=abs(python_ms(after) - python_ms(before)))


def test_a_batch_of_one_is_a_weaker_start_and_is_said_to_be():
    asked = kerbitat.predict(dry_run_of(Recipe("unfused"), 1), "A100", batch=32)
    run = kerbitat.predict(dry_run_of(Recipe("unfused"), 32), "A100")
    assert asked.gpu_busy_ms == pytest.approx(run.gpu_busy_ms, rel=0.05)
    assert any("batch of 1" in warning for warning in asked.warnings)


def dry_training(make_model, loss_of, is_mixed=False):
    def build():
        with torch.device("cuda"):
            model = make_model()
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            with torch.autocast("cuda", torch.bfloat16, enabled=is_mixed):
                loss = loss_of(model)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return kerbitat.dry_run(build)


@pytest.mark.parametrize("compiles", [False, True])
def test_experts_that_autocast_skips_stay_in_fp32_and_are_named(compiles):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=2)

    def loss_of(model):
        tokens = torch.randint(1000, (8, 512), device="cuda")
        return (torch.compile(model) if compiles else model)(input_ids=tokens, labels=tokens).loss

    wide, mixed = (dry_training(lambda: transformers.MixtralForCausalLM(config), loss_of, on) for on in (False, True))
    asked = kerbitat.predict(wide, "A100", precision="bf16")
    run = kerbitat.predict(mixed, "A100")
    if compiles:  # Generated kernels are rewritten by their shapes alone.
        assert asked.step_ms == pytest.approx(run.step_ms, rel=0.1)
        assert asked.peak_memory_bytes == pytest.approx(run.peak_memory_bytes, rel=0.1)
    else:
        assert_alike(asked, run)
    assert any("leaves aten::_grouped_mm in fp32" in warning for warning in asked.warnings)


def test_an_activation_in_place_has_its_gradient_in_16_bits():
    def make_model():
        return nn.Sequential(*(module for _ in range(4) for module in (nn.Linear(256, 256), nn.SiLU(inplace=True))))

    def loss_of(model):
        return model(torch.randn(65536, 256, device="cuda")).float().mean()

    asked = kerbitat.predict(dry_training(make_model, loss_of), "A100", precision="bf16")
    assert_alike(asked, kerbitat.predict(dry_training(make_model, loss_of, is_mixed=True), "A100"))


def test_fsdp_shards_the_state_and_leaves_the_activations_to_grow():
    profile = dry_training(
        lambda: nn.Sequential(*(module for _ in range(24) for module in (nn.Linear(8192, 8192), nn.GELU()))),
        lambda model: model(torch.randn(64, 8192, device="cuda")).mean(),
    )
    small, large = (kerbitat.predict(profile, "H100", gpus=64, parallel="fsdp", batch=batch) for batch in (64, 7000))
    activations_bytes = 2 * 24 * 7000 * 8192 * 4
    assert small.peak_memory_bytes < 2 << 30
    assert large.peak_memory_bytes - small.peak_memory_bytes == pytest.approx(activations_bytes, rel=0.1)
