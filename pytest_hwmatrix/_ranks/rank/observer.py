"""Describes each collective just before it is issued, be it from Python or, as by DDP, from C++.

torch's flight recorder would not do: it keeps no root or reduction, and is lost with a rank that aborts.
"""

import functools
import itertools
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._ranks.results import has_lost_a_peer
from pytest_hwmatrix._torch import private

__tracebackhide__ = True
#: By c10d operator: its name for users, the argument with this rank's own data, and the one with a part for each rank.
_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors", None),
    "allreduce_coalesced_": ("all_reduce", "tensors", None),
    "broadcast_": ("broadcast", "tensors", None),
    "reduce_": ("reduce", "tensors", None),
    "allgather_": ("all_gather", "input_tensors", "output_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor", None),
    "allgather_coalesced_": ("all_gather", "input_list", None),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs", None),
    "reduce_scatter_": ("reduce_scatter", "output_tensors", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "output_tensor", None),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "outputs", None),
    "gather_": ("gather", "input_tensors", None),
    "scatter_": ("scatter", "output_tensors", None),
    "alltoall_": ("all_to_all", "input_tensors", None),
    "alltoall_base_": ("all_to_all", "input", None),
    "barrier": ("barrier", "tensor", None),
    "monitored_barrier_": ("monitored_barrier", "tensor", None),
    "send": ("send", "tensors", None),
    "recv_": ("recv", "tensors", None),
    "recv_any_source_": ("recv", "tensors", None),
}
_unbox = dist.ProcessGroup.unbox
_TELLS_REDUCTIONS = private.can_tell_reductions()
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = str(Path(__file__).parents[2]) + os.sep
_INSTALLED = (*(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")), _OURS, "<")


class Observer:
    """Lasts as long as its process, and does nothing while there is no `listener`."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.listener: Callable[[str, Any], None] | None = None
        self._place = (rank, world_size)
        self._numbers = itertools.count()
        self._thread = threading.local()
        #: Why it sees nothing, on a torch that it can't watch.
        self.notice: str | None = None
        try:
            private.members_and_libraries(private.default_group())  # so that these don't fail in the midst of a test
            kernels = private.intercept_collectives(_OPERATORS, self._issue)
            private.before_new_group(self._note_group)
            self._kernels = kernels
        except IncompatibleError as error:
            self.notice = f"the ranks' collectives were not compared. For that, {error}"

    def _issue(self, operator: str, arguments: dict[str, Any], go_on: Callable[[], Any]) -> Any:
        listener = self.listener
        # A library may make one collective of others.
        if listener is None or getattr(self._thread, "is_issuing", False) or not self._is_our_world():
            return go_on()
        if (call := _describe(operator, arguments)) is None:
            return go_on()
        number = next(self._numbers)
        listener("call", call | {"number": number})
        self._thread.is_issuing = True
        try:
            return go_on()
        except Exception as error:
            if not has_lost_a_peer(error):  # its arguments were refused, so the others won't meet it
                listener("withdrawn", number)
            raise
        finally:
            self._thread.is_issuing = False

    def _note_group(self, name: str, members: list[int], libraries: str) -> None:
        if self.listener is not None and self._is_our_world():
            call = {"operation": "new_group", "group": name, "members": members, **_origin()}
            self.listener("call", call | {"number": next(self._numbers), "blocks": "gloo" in libraries})

    def _is_our_world(self) -> bool:
        """A test that makes its own default group may number the ranks in any way."""
        world = private.default_group()  # tests mock `get_rank` and its like
        return world is not None and (world.rank(), world.size()) == self._place


def _describe(operator: str, arguments: dict[str, Any]) -> Json | None:
    operation, own_name, parts_name = _OPERATORS[operator]
    group, own = _unbox(arguments["process_group"]), arguments[own_name]
    tensors = own if isinstance(own, list) else [own]
    members, libraries = private.members_and_libraries(group)
    library = _library_for(libraries, tensors[0].device.type) if tensors else None
    if len(members) < 2 or library in (None, "fake"):
        return None
    call = {"operation": operation, "group": group.group_name, "members": members, "library": library, **_origin()}
    is_synchronous = call["via"].startswith(operation) if "tag" in arguments else not arguments.get("async_op")
    call["blocks"] = is_synchronous
    if operation.endswith("barrier"):
        return call
    parts = arguments[parts_name][0] if parts_name and len(tensors) == 1 else []
    if len({part.numel() for part in parts}) > 1:  # NCCL takes uneven ones, if all ranks know them
        tensors = parts
    call["dtype"] = str(tensors[0].dtype).removeprefix("torch.")
    if operation == "all_to_all":
        return call | _amounts(arguments, len(members))
    call["shapes"] = [list(tensor.shape) for tensor in tensors]
    for field, name in (("root", "root_rank"), ("peer", "dst"), ("peer", "src")):
        if 0 <= arguments.get(name, -1) < len(members):
            call[field] = members[arguments[name]]
    if operator == "recv_any_source_" and len(members) == 2:
        call["peer"] = members[1 - group.rank()]
    if "reduce_op" in arguments:
        call["reduction"] = private.reduction_of(arguments["reduce_op"]) if _TELLS_REDUCTIONS else _reduction_as_given()
    return call | {"tag": 0 if library == "nccl" else arguments.get("tag", 0)}  # NCCL matches by order alone


def _reduction_as_given() -> str | None:
    """The argument of torch's Python function. None for a call from C++."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.endswith("distributed_c10d.py") and "op" in frame.f_locals:
            given = frame.f_locals["op"]
            return getattr(getattr(given, "op", given), "name", None)
    return None


@functools.cache
def _library_for(libraries: str, device_type: str) -> str | None:
    """`libraries` is like "cpu:gloo,cuda:nccl". None for the fake and meta tensors with which a compiler traces."""
    return dict(entry.split(":") for entry in libraries.split(",") if entry).get(device_type)


def _amounts(arguments: dict[str, Any], size: int) -> Json:
    """How many elements go to, and come from, each member."""
    amounts = {}
    for field, side in (("sends", "input"), ("receives", "output")):
        if side not in arguments:
            amounts[field] = [tensor.numel() for tensor in arguments[f"{side}_tensors"]]
            continue
        tensor, rows = arguments[side], arguments[f"{side}_split_sizes"]
        row = tensor.shape[1:].numel()
        amounts[field] = [count * row for count in rows] or [tensor.numel() // size] * size
    return amounts


def _frames() -> Iterator[tuple[FrameType, int]]:
    yield from traceback.walk_stack(sys._getframe(1))
    # A thread of torch's own works for the main one.
    yield from traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])


def _origin() -> Json:
    """The nearest line of the project's own code, and the function of torch's that was called."""
    via, outside = "", None
    for frame, line in _frames():
        path = frame.f_code.co_filename
        if path.startswith(_TORCH):
            via = frame.f_code.co_name if path.endswith("distributed_c10d.py") else via
        elif not path.startswith(_INSTALLED):
            outside = (path, line)
            break
        elif not path.startswith(_OURS):
            outside = outside or (path, line)
    path, line = outside or ("", 0)
    error = sys.exc_info()[1]
    is_main = threading.current_thread() is threading.main_thread()
    return {"via": via, "path": path, "line": line, "is_main": is_main, "handling": error and describe_error(error)}
