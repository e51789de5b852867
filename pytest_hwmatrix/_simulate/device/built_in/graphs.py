"""CUDA graphs. The shim records the operators of a capture, and runs them again."""

import itertools
import sys
import weakref
from typing import Any

import torch

from pytest_hwmatrix._simulate.device import torch_internals
from pytest_hwmatrix._simulate.device.built_in.binding import Shim
from pytest_hwmatrix._simulate.installed_torch import declared_bindings
from pytest_hwmatrix._simulate.limits import MissingFunctionError

__tracebackhide__ = True
_numbers = itertools.count(1)
_REAL_CLASS = torch.cuda.CUDAGraph


class CUDAGraph:
    """The simulation's `torch.cuda.CUDAGraph`. The shim knows each graph by its number."""

    shim: Shim

    def __init__(self, keep_graph: bool = False, **options: Any) -> None:
        self._number = next(_numbers)
        self._is_captured = False
        self._pool: tuple[int, int] | None = None
        self._generators: list[Any] = []
        #: Each generator, with the offset that it had when the capture began.
        self._offsets: list[tuple[Any, int]] = []
        finalizer = weakref.finalize(self, self.shim.forget_graph, self._number)
        finalizer.atexit = False

    def __getattr__(self, name: str) -> Any:
        """Raise a limit for what only the real class has. A name that it lacks too is a typo, and no limit."""
        if hasattr(_REAL_CLASS, name) or name in declared_bindings("_CUDAGraph"):
            raise MissingFunctionError(f"CUDAGraph.{name}")
        raise AttributeError(f"'CUDAGraph' object has no attribute {name!r}")

    def register_generator_state(self, generator: Any) -> None:
        self._generators.append(generator)

    def capture_begin(self, pool: tuple[int, int] | None = None, *args: Any, **options: Any) -> None:
        if self._is_captured:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, create a new instance."
            )
        torch.cuda.init()
        self.shim.call("begin_capture")
        self._pool = pool or (self._number, 0)
        generators = [*torch.cuda.default_generators, *self._generators]
        self._offsets = [(generator, generator.get_offset()) for generator in generators]

    def capture_end(self) -> None:
        self._is_captured = self.shim.call("end_capture", self._number)
        for generator, offset in self._offsets:  # only a replay draws numbers
            generator.set_offset(offset)
        is_raising = sys.exc_info()[1] is not None  # that error says more than this one would
        if not self._is_captured and not is_raising:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")

    def instantiate(self) -> None:
        self._check_captured("instantiate")

    def replay(self) -> None:
        self._check_captured("replay")
        self.shim.call("replay", self._number)

    def pool(self) -> tuple[int, int] | None:
        self._check_captured("pool")
        return self._pool

    def reset(self) -> None:
        self._is_captured = False
        self.shim.forget_graph(self._number)

    def _check_captured(self, method: str) -> None:
        if not self._is_captured:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")


def provide(shim: Shim) -> None:
    """Put our class in the place of torch's, wherever torch has imported that."""
    CUDAGraph.shim = shim
    bindings = {
        "_CUDAGraph": CUDAGraph,
        "_cuda_isCurrentStreamCapturing": shim.is_capturing,
        "_graph_pool_handle": lambda: (0, next(_numbers)),
    }
    torch_internals.provide_bindings(bindings)
    torch_internals.replace(torch.cuda.graphs, bindings | {"CUDAGraph": CUDAGraph})
    torch_internals.replace(torch.cuda, {"CUDAGraph": CUDAGraph})
