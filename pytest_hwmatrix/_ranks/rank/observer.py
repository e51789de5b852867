"""Describes each collective just before it is issued, be it from Python or, as by DDP, from C++.

torch's flight recorder would not do: it keeps no root or reduction, and is lost with a rank that aborts.
"""

import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from pytest_hwmatrix._model.backends import is_nccl
from pytest_hwmatrix._model.codec import Json
from pytest_hwmatrix._model.errors import IncompatibleError
from pytest_hwmatrix._model.words import describe_error
from pytest_hwmatrix._ranks.results import has_lost_a_peer
from pytest_hwmatrix._torch import private
from pytest_hwmatrix._torch.frames import caller, is_installed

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
    "gather_into_tensor_": ("gather", "input_tensor", None),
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
#: A monitored barrier with a timeout up to this, in milliseconds, is there to find out who stays away.
_SHORT_TIMEOUT = 120_000
_PLAIN_TRANSFERS = ("send", "recv", "isend", "irecv")


class Observer:
    """Lasts as long as its process, and does nothing while there is no `listener`."""

    def __init__(self, rank: int, world_size: int) -> None:
        self.listener: Callable[[str, Any], None] | None = None
        self._place = (rank, world_size)
        self._numbers = itertools.count()
        self._thread = threading.local()
        self._has_threads = False
        #: Why it sees nothing, on a torch that it can't watch.
        self.notice: str | None = None
        try:
            private.members_and_libraries(private.default_group())  # so that these don't fail in the midst of a test
            kernels = private.intercept_collectives(_OPERATORS, self._issue)
            private.before_new_group(self._note_group)
            private.around_batches(functools.partial(setattr, self._thread, "is_in_batch"))
            self._kernels = kernels
        except IncompatibleError as error:
            self.notice = f"the ranks' collectives were not compared. For that, {error}"

    def move_to(self, rank: int, world_size: int, listener: Callable[[str, Any], None]) -> None:
        self._place, self.listener = (rank, world_size), listener

    def _issue(self, operator: str, arguments: dict[str, Any], go_on: Callable[[], Any]) -> Any:
        listener = self.listener
        # A library may make one collective of others.
        if listener is None or getattr(self._thread, "is_issuing", False) or not self._is_our_world():
            return go_on()
        if (call := _describe(operator, arguments, getattr(self._thread, "is_in_batch", False))) is None:
            return go_on()
        had_threads, self._has_threads = self._has_threads, _has_own_threads()
        if had_threads or self._has_threads:
            listener("threads", self._has_threads)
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
            call = {"operation": "new_group", "group": name, "members": members, **_origin(*caller())}
            self.listener("call", call | {"number": next(self._numbers), "blocks": "gloo" in libraries})

    def _is_our_world(self) -> bool:
        """A test that makes its own default group may number the ranks in any way."""
        world = private.default_group()  # tests mock `get_rank` and its like
        return world is not None and (world.rank(), world.size()) == self._place


def _describe(operator: str, arguments: dict[str, Any], is_in_batch: bool) -> Json | None:
    operation, own_name, parts_name = _OPERATORS[operator]
    group, own = _unbox(arguments["process_group"]), arguments[own_name]
    tensors = own if isinstance(own, list) else [own]
    members = private.members_and_libraries(group)[0]
    library = private.library_for(group, tensors[0].device.type) if tensors else None
    if len(members) < 2 or library is None or library == "fake":
        return None
    path, line, functions = caller()
    call = {"operation": operation, "group": group.group_name, "members": members, "library": library}
    call |= _origin(path, line, functions)
    is_synchronous = call["via"].startswith(operation) if "tag" in arguments else not arguments.get("async_op")
    call["blocks"] = is_synchronous
    if operation.endswith("barrier"):
        return call | {"gives_up": operation == "monitored_barrier" and 0 <= arguments["timeout"] <= _SHORT_TIMEOUT}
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
    if "tag" not in arguments or not is_nccl(library):
        return call | {"tag": arguments.get("tag", 0)}
    # NCCL matches by order alone. A call from C++ may be in a batch that we can't see.
    is_batched = (
        is_in_batch or "batch_isend_irecv" in functions or not any(map(_PLAIN_TRANSFERS.__contains__, functions))
    )
    return call | {
        "is_batched": is_batched,
        "is_on_pair": not is_batched and private.has_pair_communicators(group, library),
    }


def _reduction_as_given() -> str | None:
    """The argument of torch's Python function. None for a call from C++."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.endswith("distributed_c10d.py") and "op" in frame.f_locals:
            given = frame.f_locals["op"]
            return getattr(getattr(given, "op", given), "name", None)
    return None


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


def _origin(path: str, line: int, functions: list[str]) -> Json:
    error, via = sys.exc_info()[1], next(reversed(functions), "")
    is_main = threading.current_thread() is threading.main_thread()
    return {"via": via, "path": path, "line": line, "is_main": is_main, "handling": error and describe_error(error)}


def _has_own_threads() -> bool:
    """Libraries' threads in the background are daemons that run none of the project's code."""
    for thread in threading.enumerate():
        if thread is threading.main_thread() or thread.name.startswith(("hwmatrix", "pytest_timeout")):
            continue
        if not thread.daemon or isinstance(thread, threading.Timer):
            return True
        frame = sys._current_frames().get(thread.ident or 0)
        if frame and not all(is_installed(each.f_code.co_filename) for each, _ in traceback.walk_stack(frame)):
            return True
    return False
