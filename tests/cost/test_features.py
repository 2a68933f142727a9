"""The shipped model and the rules name the same features. One that the model lacks would be dropped silently."""

from collections import Counter, defaultdict

import pytest

from fit.recordings import read_recordings
from kerbitat.cost.by_name import part_by_name
from kerbitat.cost.model.fitted import model
from kerbitat.cost.model.network import NETWORKS
from kerbitat.gpus import find
from kerbitat.ops import Lowered, Target
from kerbitat.record import Tensor, make_call
from kerbitat.simulate.what_if.passes import graph_as_run
from measurements import data
from tests.snapshot.cases import SOURCES, profile_of

RARE = 30  # The fit leaves out a tag that it has hardly seen.
NEVER_MEASURED = {"attention": {"fp32"}}
NEWER_KINDS = ("qlora_llama_8b", "liger_llama_1b", "qwen3_moe", "mask_rcnn", "graph_convolution", "resnet50_compiled",
               "flex_documents_compiled", "float8_llama_compiled", "int8_llama_prefill", "int4_llama_short_prompt",
               "generate_nf4_llama_host", "liger_gemma2", "policy_gradient_host")  # fmt: skip
ONLY_IN_PUBLISHED_TABLES = ("minimum", "triu", "xlogy", "smooth_l1_loss")


@pytest.fixture(scope="module")
def features():
    """How many of the measured calls and kernels have each feature, by network."""
    recordings = [one for path in sorted(data.SWEEPS.iterdir()) for one in read_recordings(path)]
    samples = [sample for recording in recordings for sample in recording.samples[::3]]
    profiles = [*map(profile_of, SOURCES), *map(data.read_dry_run, NEWER_KINDS)]
    calls = {sample.call for sample in samples} | {
        call for one in profiles for call in (*one.calls, *graph_as_run(one).calls)
    }
    calls |= {make_call(f"aten::{name}", Tensor((9, 9), "float32")) for name in ONLY_IN_PUBLISHED_TABLES}
    kernels = [kernel for owner in (*samples[::4], *profiles) for kernel in owner.kernels[:300]]
    kernels += data.read_trace("h100", "lstm_seq2seq").kernels[:300]

    h100 = find("H100")
    parts = [
        part
        for gpu in map(find, ("H100", "A100", "P100"))
        for call in calls
        for part in Lowered(call).parts(Target(gpu))
    ]
    parts += [part_by_name(kernel, kernel.duration_us + 1, h100, Target(h100)) for kernel in kernels]
    found = defaultdict(Counter)
    for part in parts:
        found[part.network].update(name for name, _ in part.features if not name.startswith("word "))
    return found


def fitted_on(network):
    return {name for name in map(str, model().parameters[f"{network}.inputs"]) if not name.startswith("word ")}


@pytest.mark.parametrize("network", NETWORKS)
def test_some_rule_gives_each_feature_that_the_model_was_fitted_on(features, network):
    assert fitted_on(network) - set(features[network]) == set()


@pytest.mark.parametrize("network", NETWORKS)
def test_the_model_knows_each_feature_that_the_rules_give(features, network):
    common = {name for name, count in features[network].items() if count >= RARE}
    assert common - fitted_on(network) == NEVER_MEASURED.get(network, set())
