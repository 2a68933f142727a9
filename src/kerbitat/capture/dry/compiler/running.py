"""Runs the Python that Inductor has written. It allocates, frees and calls libraries as on a GPU."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering

from kerbitat.capture.dry import private
from kerbitat.capture.dry.compiler.known import KnownValues
from kerbitat.capture.dry.compiler.paths import Path
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.storages import CPU, META, Place
from kerbitat.capture.dry.tape import Generated
from kerbitat.capture.patches import Patches
from kerbitat.ops.builtin.generated import GENERATED

Access = tuple[Tensor, float]  # with the share of it that is touched

_FILE_NAME = "<written by Inductor>"


class Runner:
    def __init__(self, run: Dispatcher, patches: Patches) -> None:
        self._run = run
        self._is_graphed = False
        self._renaming: tuple[Path, Path] = ((), ())
        self._root = ""
        self._context_by_node: dict[int, tuple[str, tuple[Path, Path]]] = {}
        patches.replace(AsyncCompile, "triton", self._hand_written_kernel)

    def module_of(self, graph: GraphLowering, source: str) -> ModuleType:
        module = ModuleType("generated")
        module.__file__ = _FILE_NAME
        names = vars(module)
        names |= graph.constants | graph.torchbind_constants | getattr(graph, "opaque_value_type_classes", {})
        exec(compile(source, _FILE_NAME, "exec"), names)
        names |= {"launch": self._launch, "enter": self._enter, "empty_strided_cuda": self._allocate}
        names |= dict.fromkeys(("empty_strided_cpu", "empty_strided_cpu_pinned"), _zeros_on_cpu)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", os.devnull, []

        for constant in graph.constants.values():
            if constant.is_meta and self._run.ledger.find(constant) is None:
                self._run.ledger.add(constant, Place.GPU)
        call = partial(self._call, module.call, KnownValues(graph, self._run))
        names["call"] = partial(self._run.tape.python.uncounted, call)
        return module

    def _call(self, call: Callable[[list[Any]], Any], known: KnownValues, inputs: list[Any]) -> Any:
        tape = self._run.tape
        outer = tape.generated, self._root, self._renaming
        if private.in_backward() and private.running_node() in self._context_by_node and not tape.modules:
            self._root, self._renaming = self._context_by_node[private.running_node()]
        else:
            self._root = tape.modules[-1] if tape.modules else ""
            self._context_by_node[private.newest_node()] = self._root, self._renaming

        tape.generated = Generated(self._root, self._is_graphed)
        try:
            with known.following(inputs) as finish:
                outputs = call(inputs)
                finish(outputs)
            return outputs
        finally:
            tape.generated, self._root, self._renaming = outer

    def standing_for(self, compiled: Path, running: Path, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function that was compiled for one block, to run for another."""

        def run(*inputs: Any) -> Any:
            before = self._renaming
            self._renaming = compiled, running
            try:
                return self._run.tape.python.uncounted(function, *inputs)
            finally:
                self._renaming = before

        return run

    def graphed(self, call: Callable[[list[Any]], Any], *_: Any, **__: Any) -> Callable[[list[Any]], Any]:
        def replay(inputs: list[Any]) -> Any:
            generated = self._run.tape.generated  # A graph that is partitioned replays some of its parts.
            self._is_graphed = True
            if generated:
                generated.is_graphed = True
            try:
                return call(inputs)
            finally:
                self._is_graphed = False
                if generated:
                    generated.is_graphed = False

        return replay

    def _enter(self, path: Path) -> None:
        compiled, running = self._renaming
        if path[: len(compiled)] == compiled:
            path = (*running, *path[len(compiled) :])
        assert self._run.tape.generated is not None
        self._run.tape.generated.module = ".".join(filter(None, (self._root, *path)))

    def _allocate(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        with private.real_cpu():
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=META)
            self._run.adopt([tensor])
        return tensor

    def _launch(self, reads: list[Access], writes: list[Access], rows: int, length: int, facts: Any) -> None:
        with private.real_cpu():
            inputs = [tensor for tensor, _ in reads]
            outputs = [tensor for tensor, _ in writes]
            shares = tuple(share for _, share in (*reads, *writes))
            largest = max((tensor.numel() * share for tensor, share in (*reads, *writes)), default=0)
            spread = round(rows * length / max(1, largest), 6)
            self._run.record(GENERATED, [inputs, shares, spread, int(length), *facts], outputs)
            self._run.values.forget(outputs)

    def _hand_written_kernel(self, _: AsyncCompile, name: str, *__: Any, **___: Any) -> SimpleNamespace:
        return SimpleNamespace(run=lambda *args, **_: self._run.record_triton(name, list(args)))


def _zeros_on_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    with private.real_cpu():
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
        tensor.untyped_storage().fill_(0)
        return tensor
