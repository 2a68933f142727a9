"""Inductor, up to the point where it would write, tune and build its kernels."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config, constant_folding, lowering, scheduler, utils
from torch._inductor.codegen import common
from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides
from torch._inductor.codegen.triton import TritonKernel, TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.fx_passes import pad_mm
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils import _triton

from kerbitat.capture.dry.compiler.blocks import compile_by_blocks
from kerbitat.capture.dry.compiler.fakes import for_python, hint_of, on_cpu
from kerbitat.capture.dry.compiler.kernels import launch_line, module_line
from kerbitat.capture.dry.compiler.running import Runner
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.patches import Patches
from kerbitat.notices import NoticeKind, Weight

# These would time candidates on the GPU, or are outside what the stand-ins can run.
_TURNED_OFF = """
    max_autotune max_autotune_gemm max_autotune_pointwise coordinate_descent_tuning benchmark_kernel benchmark_fusion
    combo_kernels cpp_wrapper size_asserts alignment_asserts benchmark_harness triton.multi_kernel
"""
_OPTIONS = dict.fromkeys(_TURNED_OFF.split(), False) | {
    "allow_buffer_reuse": False,  # The allocator reuses them just as well, and each buffer is then one storage.
    "compile_threads": 1,
}
_AUTOGRAD_OPTIONS = {
    "force_non_lazy_backward_lowering": True,  # A failure then comes while the code can still run eagerly.
    "graphsafe_rng_functionalization": False,  # which needs a GPU's generator
}
_PADDED_FROM_INTENSITY = 100  # chosen: multiply-adds for each element. Inductor times the matmul both ways.

_NOT_TUNED = NoticeKind(
    "autotuning_left_out",
    Weight.MINOR,
    "max-autotune times kernels on the GPU, which a dry run cannot. The time is that of the default mode.",
)


class _NoKernels(scheduler.BaseScheduling):
    """For a graph's work on the CPU, which is left out. Its results are only allocated."""

    def group_fn(self, sizes: Any) -> Any:
        return tuple(map(tuple, sizes))

    def can_fuse_vertical(self, *_: Any) -> bool:
        return False

    can_fuse_horizontal = can_fuse_vertical

    def codegen_node(self, node: Any) -> None:
        for one in node.get_nodes():
            one.mark_run()

    def flush(self) -> None:
        pass


def install_inductor(run: Dispatcher, patches: Patches) -> None:
    runner = Runner(run, patches)
    _stand_in_for_gpu(patches)
    _stand_in_for_kernels(patches)
    patches.replace(GraphLowering, "_compile_to_module_lines", lambda graph, code: runner.module_of(graph, code.value))
    patches.replace(compile_fx, "cudagraphify", runner.graphed)

    is_compiling = False  # `compile_fx` calls itself.

    def compile_graph(original: Any, graph: GraphModule, inputs: Any, config_patches: Any = None, **more: Any) -> Any:
        nonlocal is_compiling
        if is_compiling or V.get_aot_compilation() is True:
            return original(graph, inputs, config_patches=config_patches, **more)
        asked = config_patches or {}
        if asked.get("max_autotune", config.max_autotune):
            run.tape.warn(_NOT_TUNED())
        is_compiling = True
        try:
            with config.patch(asked | _OPTIONS), torch._functorch.config.patch(_AUTOGRAD_OPTIONS):
                return compile_by_blocks(graph, inputs, partial(original, **more), runner)
        finally:
            is_compiling = False

    patches.wrap(compile_fx, "compile_fx", compile_graph)
    patches.wrap(compile_fx, "_compile_fx_inner", _with_cuda_arguments)


def _with_cuda_arguments(original: Callable[..., Any], graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """The ops that C++ has called name the device that it saw."""
    for module in graph.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                node.args = map_aggregate(node.args, for_python)
                node.kwargs = map_aggregate(node.kwargs, for_python)
            module.recompile()
    return original(graph, *args, **kwargs)


def _stand_in_for_gpu(patches: Patches) -> None:
    is_big_gpu = getattr(utils, "_is_big_gpu", utils.is_big_gpu)  # The cache has moved there by PyTorch 2.16.
    for cached in (DeviceProperties.create, is_big_gpu):
        cached.cache_clear()
        patches.callback(cached.cache_clear)
    for name in ("get_device_properties", "current_device", "device_count", "synchronize"):
        patches.set(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    patches.replace(CudaInterface.Worker, "get_device_properties", torch.cuda.get_device_properties)
    for name, module in list(sys.modules.items()):  # Dynamo would go on to import it.
        if name.startswith("torch._inductor.") and vars(module).get("has_triton") is _triton.has_triton:
            patches.set(module, "has_triton", lambda **_: True)
    _triton.has_triton.cache_clear()
    patches.callback(_triton.has_triton.cache_clear)

    patches.replace(CUDADeviceOpOverrides, "device_guard", lambda _, index: f"torch.cuda.device({index})")
    patches.replace(lowering, "is_triton_fp8_dtype_supported", lambda *_, **__: True)  # or such code would not run
    patches.replace(pad_mm, "_should_pad", _should_pad)
    patches.wrap(constant_folding.ConstantFolder, "run", _fold_on_cpu)


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return func(*map_aggregate(args, on_cpu), **map_aggregate(kwargs or {}, on_cpu))


def _fold_on_cpu(original: Callable[..., Any], *args: Any) -> Any:
    with _OnCpu():
        return original(*args)


def _should_pad(match: Any, left: torch.Tensor, right: torch.Tensor, *_: Any) -> bool:
    m, k, n = map(hint_of, (*left.shape[-2:], right.shape[-1]))
    alignment = pad_mm.get_alignment_size(left)
    leading_sizes = (k if left.stride(-1) == 1 else m, n if right.stride(-1) == 1 else k, n)
    is_misaligned = any(size % alignment for size in leading_sizes)
    return is_misaligned and m * n * k > _PADDED_FROM_INTENSITY * (m * k + k * n + m * n)


def _stand_in_for_kernels(patches: Patches) -> None:
    common.init_backend_registration()
    on_cpu = common.DeviceCodegen(_NoKernels, PythonWrapperCodegen)
    patches.set(common, "device_codegens", common.device_codegens | {"cpu": on_cpu})

    patches.replace(TritonKernel, "codegen_kernel", lambda *_, **__: "")
    patches.replace(TritonScheduling, "define_kernel", lambda *_: "kernel")
    patches.replace(TritonScheduling, "codegen_comment", lambda *_, **__: None)
    patches.replace(TritonKernel, "call_kernel", _call_kernel)
    patches.wrap(scheduler.Scheduler, "enter_context", _enter_node)
    patches.replace(PythonWrapperCodegen, "write_triton_header_once", lambda _: None)
    patches.replace(PythonWrapperCodegen, "write_get_raw_stream", lambda *_: "0")


def _call_kernel(kernel: TritonKernel, name: str, node: Any = None, deallocate_ws: bool = True) -> None:
    wrapper = V.graph.wrapper_code
    for workspace in kernel.args.workspace_args:
        wrapper.generate_workspace_allocation(workspace)
    wrapper.writeline(launch_line(kernel))
    if deallocate_ws:
        kernel.deallocate_workspaces()


def _enter_node(original: Callable[..., None], own_scheduler: Any, node: Any) -> None:
    original(own_scheduler, node)
    V.graph.wrapper_code.writeline(module_line(node))
