"""Which kernels communicate, and which collective a name stands for."""

import re
from functools import lru_cache

_SPELLINGS = {
    "allreduce": "all_reduce", "barrier": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all", "dispatch": "all_to_all", "combine": "all_to_all", "crossdevicereduce": "all_reduce",
    "broadcast": "broadcast", "reduce": "reduce", "send": "send_recv", "recv": "send_recv", "gather": "send_recv",
    "scatter": "send_recv",
}  # fmt: skip

# NCCL and NVSHMEM; PyTorch's symmetric memory; vLLM's, SGLang's, TensorRT-LLM's and FlashInfer's own collectives;
# Transformer Engine's user buffers; and DeepEP's and pplx's exchange of tokens between experts.
COMMUNICATION_KERNELS = (
    r"nccl|nvshmem|all_?reduce|all_?gather(?!_copy)|reduce_?scatter|all_?to_?all|all2all|cross_device_reduce"
    r"|multimem_|symmetric_memory::barrier|userbuffers_|kuserbuffers"
    r"|(?:deep_ep|dpsk::ep|hybrid_ep|pplx|internode|intranode).*(?:dispatch(?!_layout)|combine)"
)
_IS_COMMUNICATION = re.compile(COMMUNICATION_KERNELS)


@lru_cache(maxsize=1024)
def collective_name(text: str) -> str:
    """From any spelling: `_allgather_base`, `nccl:all_reduce`, `ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL`."""
    letters = re.sub("[^a-z]", "", _function_of(text))
    return next((name for spelling, name in _SPELLINGS.items() if spelling in letters), "")


@lru_cache(maxsize=65536)
def collective_of_kernel(name: str) -> str:
    """Empty for one that does not communicate. Inductor names its loops for the collectives beside them too."""
    function = _function_of(name)
    if function.startswith("triton_") or not _IS_COMMUNICATION.search(function):
        return ""
    return collective_name(name) or "send_recv"


def _function_of(name: str) -> str:
    return re.split("[(<]", name.replace("(anonymous namespace)", ""), maxsplit=1)[0].lower()
