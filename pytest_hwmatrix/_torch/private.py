"""Every call into torch's private API, but for those of the simulated device."""

import contextlib
import datetime
import functools
import gc
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from pytest_hwmatrix._model.backends import is_nccl
from pytest_hwmatrix._model.errors import private_attribute
from pytest_hwmatrix._model.inventory import is_older

Function = TypeVar("Function", bound=Callable[..., Any])
_UNUSED_TAG = (1 << 31) - 7


def _private(path: str, owner: Any = torch) -> Any:
    return private_attribute(owner, path, "torch")


def collectives_issued() -> dict[str, int | None]:
    """How many operations this rank has issued on each of its groups, where the library counts them."""
    counts: dict[str, int | None] = {}
    for group, name in _private("distributed.distributed_c10d._world.pg_names").items():
        counts[name] = None
        with contextlib.suppress(RuntimeError):
            counts[name] = int(_private("_get_sequence_number_for_group", group)())
    return counts


def never_compiled(function: Function) -> Function:
    """Dynamo would trace a kernel of ours, and all that it calls, if compiled code reached it."""
    frames = _private("_C._dynamo.eval_frame")
    skip = _private("_FrameAction.SKIP", frames)
    _private("set_code_exec_strategy", frames)(function.__code__, _private("_FrameExecStrategy", frames)(skip, skip))
    return function


def defaults_of(operator: Any) -> dict[str, Any]:
    """Every argument's, in their order. A kernel in Python is not given the last ones if they have these values."""
    return {each.name: each.default_value for each in _private("_schema.arguments", operator)}


def intercept_collectives(
    names: Iterable[str], intercept: Callable[[str, dict[str, Any], Callable[[], Any]], Any]
) -> Any:
    """`intercept` gets the operator's name, its arguments, and a way to run it. Keep the result alive."""
    library = torch.library.Library("c10d", "IMPL")
    # Every call passes this key, just before its device's kernel.
    below = _private("_C._dispatch_keyset_full_after")(torch.DispatchKey.BackendSelect)

    def kernel(name: str, operator: Any, defaults: dict[str, Any], keys: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        arguments = defaults | dict(zip(defaults, args, strict=False))
        return intercept(name, arguments, functools.partial(operator.redispatch, keys & below, *args))

    never_compiled(kernel)
    for name in filter(functools.partial(hasattr, torch.ops.c10d), names):  # some are newer than this torch
        operator = getattr(torch.ops.c10d, name).default
        kernel_of_one = functools.partial(kernel, name, operator, defaults_of(operator))
        library.impl(name, kernel_of_one, "BackendSelect", with_keyset=True)
    return library


def before_new_group(listen: Callable[[str, list[int], str], None]) -> None:
    """`listen` gets the name, members and libraries of each subgroup that this rank is told of, member or not."""

    def if_subgroup(given: dict[str, Any]) -> None:
        if given["global_ranks_in_group"]:
            listen(given["group_name"], list(given["global_ranks_in_group"]), str(given["backend"]))

    _before_any_group(if_subgroup)


def before_default_group(listen: Callable[[Any, int, int], None]) -> None:
    """`listen` gets its store, this process's rank, and its size."""

    def if_default(given: dict[str, Any]) -> None:
        if not given["global_ranks_in_group"]:
            listen(given["store"], given["group_rank"], given["group_size"])

    _before_any_group(if_default)


def _before_any_group(listen: Callable[[dict[str, Any]], None]) -> None:
    stock = _private("distributed.distributed_c10d._new_process_group_helper")
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def make(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = signature.bind(*args, **kwargs).arguments
        if given["backend"] != "fake":
            listen(given)
        return stock(*args, **kwargs)

    torch.distributed.distributed_c10d._new_process_group_helper = make


def around_batches(listen: Callable[[bool], None]) -> None:
    """`listen` is told when NCCL's group of calls opens and closes, as in `batch_isend_irecv`."""
    for name, is_open in (("_start_coalescing", True), ("_end_coalescing", False)):
        stock = _private(f"distributed.ProcessGroup.{name}")

        def call(group: Any, device: Any, stock: Any = stock, is_open: bool = is_open) -> Any:
            __tracebackhide__ = True
            listen(False)
            result = stock(group, device)
            listen(is_open)
            return result

        setattr(torch.distributed.ProcessGroup, name, call)


def binds_every_group(library: str) -> bool:
    """Whether this name stands for torch's newer backend over NCCL, which binds each of its groups to a device."""
    c10d, choice = torch.distributed.distributed_c10d, os.environ.get("TORCH_DIST_USE_NCCL2")
    is_default = hasattr(c10d, "_nccl2_device")
    is_chosen = choice != "0" if is_default else choice == "1" and hasattr(c10d, "_create_nccl2_process_group")
    return is_chosen if library == "nccl" else library != "nccl-legacy"


def has_pair_communicators(group: Any, library: str) -> bool:
    """Whether a send or receive outside a batch goes through a communicator that only its two ranks have.

    It does in the older backend unless the group is bound to a device (`pointToPoint` in ProcessGroupNCCL.cpp), and in
    the lazy one. The newer one has a single communicator.
    """
    return library == "nccl-lazy" or (not binds_every_group(library) and group.bound_device_id is None)


@functools.cache
def _library_among(libraries: str, device_type: str) -> str | None:
    return dict(entry.split(":") for entry in libraries.split(",") if entry).get(device_type)


def library_for(group: Any, device_type: str) -> str | None:
    """None for the fake and meta tensors with which a compiler traces."""
    return _library_among(members_and_libraries(group)[1], device_type)


def default_group() -> Any:
    return _private("distributed.distributed_c10d._world.default_pg")


def members_and_libraries(group: Any) -> tuple[list[int], str]:
    """Both are empty for a group that was made behind the back of `torch.distributed`."""
    ranks, libraries = (
        _private(f"distributed.distributed_c10d._world.{name}") for name in ("pg_group_ranks", "pg_backend_config")
    )
    return list(ranks.get(group, ())), libraries.get(group, "")


def _backends_of(group: Any) -> list[Any]:
    return [_private("_get_backend", group)(device) for device in _private("_device_types", group)]


def can_tell_reductions() -> bool:
    """Before 2.10, the dispatcher hands Python a reduction as an object with nothing to read."""
    return not is_older(str(torch.__version__), "2.10")


def reduction_of(boxed: Any) -> str:
    return str(torch.distributed.ReduceOp.RedOpType(_private("op", boxed)()).name)


@contextlib.contextmanager
def group_timeout(group: Any, collective: str, seconds: float) -> Iterator[None]:
    """Other libraries keep the timeout with which their group was made."""
    if collective != "gloo" and not is_nccl(collective):
        yield
        return
    libraries = _backends_of(group)

    def set_on_each(timeout: datetime.timedelta) -> None:
        for library in libraries:
            _private("_set_default_timeout", library)(timeout)

    set_timeout = getattr(group, "set_timeout", set_on_each)  # torch 2.8 lacks it
    earlier = _private("options._timeout", libraries[0])
    set_timeout(datetime.timedelta(seconds=seconds))
    try:
        yield
    finally:
        if torch.distributed.is_initialized() and torch.distributed.group.WORLD is group:
            set_timeout(earlier)


def set_global_precision(precision: str) -> None:
    """`torch.backends.fp32_precision`, which refuses to be set after `disable_global_flags`."""
    _private("_C._set_fp32_precision_setter")("generic", "all", precision)


def abort_groups() -> None:
    """Make collectives that are waiting, in any thread, raise. All groups go at once, or NCCL could deadlock."""
    if not torch.distributed.is_initialized():
        return
    for group in list(_private("distributed.distributed_c10d._world.pg_names")):
        libraries = _backends_of(group)
        # gloo has no abort, but one receive that times out closes all of a group's connections.
        for gloo in (each for each in libraries if type(each).__name__ == "ProcessGroupGloo" and group.size() > 1):
            with contextlib.suppress(RuntimeError):
                nothing = gloo.recv([torch.empty(1, device="cpu")], (group.rank() + 1) % group.size(), _UNUSED_TAG)
                nothing.wait(datetime.timedelta(milliseconds=1))
    _private("distributed.distributed_c10d._abort_process_group")()


def is_in_bad_fork(device_module: Any) -> bool:
    """Only torch's own modules are sure to have this; a vendor's copy of `torch.cuda` mostly does."""
    return bool(getattr(device_module, "_is_in_bad_fork", bool)())


def has_context(device_type: str, index: int) -> bool:
    """False only for a device that this process is known not to have touched."""
    return device_type != "cuda" or bool(_private("_C._cuda_hasPrimaryContext")(index))


def free_library_workspaces() -> bool:
    """cuBLAS keeps its workspace after the first matrix product, which would look like a leak.

    False if it has to stay: a captured graph holds its address, and would go on writing there.
    """
    if not torch.cuda.is_initialized():
        return True
    graph = _private("_C._CUDAGraph")
    if any(issubclass(type(each), graph) for each in gc.get_objects()):
        return False
    _private("_C._cuda_clearCublasWorkspaces")()
    return True


def explicit_default_device() -> Any:
    """What `set_default_device` was given. `get_default_device` would allocate on it, and never says None."""
    return getattr(getattr(_private("_GLOBAL_DEVICE_CONTEXT"), "device_context", None), "device", None)


def default_tolerances(*dtypes: Any) -> tuple[float, float]:
    rtol, atol = _private("testing._comparison.default_tolerances")(*dtypes)
    return rtol, atol


def extension_slot_owner() -> str | None:
    name = str(_private("_C._get_privateuse1_backend_name")())
    return None if name == "privateuseone" else name
