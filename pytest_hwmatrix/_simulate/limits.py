"""What the simulation can't do, and how to tell that from a failure: by an exception's type, and by who raised it."""

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from pytest_hwmatrix._model.errors import is_raised_by_torch, members_of, modules_passed_by

#: What is needed, for the limits that are met in several places.
OTHER_LAYOUTS = "sparse, nested or quantized tensors"
CAPABILITIES = "the capabilities of a device"
MANAGEMENT_LIBRARY = "the GPU's management library"
HALF_KERNEL = "a half-precision kernel that the CPU lacks"
_EXTENSION = "a compiled CUDA extension"
_DRIVER = "the CUDA driver"

_OUR_MESSAGE = re.compile(r"needs ([^;\n]+); the simulation lacks it")
#: The names in `torch._C` that lead to a GPU's runtime.
GPU_BINDING = re.compile(
    r"_(cuda|cudnn|mps|xpu|nccl|nvtx|gds)|_(host|graph_pool|rocm)_|_(scatter|gather|broadcast)(_out|_coalesced)?$"
)
#: The real runtime's codes for a stub, for no driver and for no card: all that it can find under the simulation.
_NO_DRIVER = (34, 35, 100)
_GPU_BUILDS_PART = re.compile(
    r"^Tried to instantiate dummy base class (\w+)|^cannot import name '(\w+)' from 'torch\._C|"
    r"^type (torch\.cuda\.\w+) not available"
)
#: torch and the system's loader give these no type of their own. They count only if one of those has raised them.
_TORCHS_WORDS = {
    _EXTENSION: (
        r"lib(cuda|cudart|cublas(Lt)?|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc|(c10|torch)_cuda)\.so[.\d]*: "
        r"cannot open|^CUDA_HOME environment variable is not set|[Nn]ot compiled with (GPU|CUDA) support"
    ),
    _DRIVER: r"undefined symbol: (cu|nvml)[A-Z]|CUDA driver is a stub library",
    "a kernel that only torch's GPU builds have": r"DispatchStub: (missing kernel|unsupported device)",
    "a feature that torch keeps from devices written in Python": (
        r"PrivateUse1HooksInterface|^Backend doesn't support|^Unknown device type .* for Dlpack|"
        r"device \w+ nyi|^Device \w+ not supported|^Expected storage != nullptr"
    ),
}

#: What the limits needed that were raised since `take_raised`, in case a test has caught them.
_raised: list[str] = []
#: What has been done in another way since `take_bypassed`, which leaves a test its verdict.
_bypassed: dict[str, None] = {}


class ShimDevice(Protocol):
    def take_limit(self) -> str | None: ...
    def settle(self) -> str | None: ...
    def watch_streams(self, from_now: bool) -> None: ...


#: The shim, once torch has been imported with it.
devices: list[ShimDevice] = []
#: In a test's child, this tells the test's process.
forward: Callable[[str, str], None] | None = None


def reason_for(needed: str) -> str:
    return f"needs {needed}; the simulation lacks it"


class SimulationLimitError(NotImplementedError):
    def __init__(self, needed: str) -> None:
        # DataParallel and DataLoader raise a worker's exception anew, from the text of its traceback.
        self.needed = [needed, *_OUR_MESSAGE.findall(needed)][-1]
        if forward is None:
            _raised.append(self.needed)
        else:
            forward("limit", self.needed)
        super().__init__(reason_for(self.needed))

    def __reduce__(self) -> tuple[Any, ...]:
        return SimulationLimitError, (self.needed,)


class MissingFunctionError(AttributeError):
    """A limit that is not noted when it is caught, since libraries probe device modules with `hasattr`."""

    def __init__(self, needed: str) -> None:
        self.needed = needed
        super().__init__(reason_for(needed))


def lacking(needed: str) -> Callable[..., NoReturn]:
    def raise_limit(*args: Any, **kwargs: Any) -> NoReturn:
        raise SimulationLimitError(needed)

    return raise_limit


def take_raised() -> list[str]:
    needs = [*_raised, *filter(None, (device.take_limit() for device in devices))]
    _raised.clear()
    return needs


def note_bypassed(needed: str) -> None:
    if forward is not None:
        forward("bypassed", needed)
    _bypassed[needed] = None


def take_bypassed() -> list[str]:
    needs = list(_bypassed)
    _bypassed.clear()
    return needs


def limit_behind(error: BaseException | None) -> str | None:
    """What is needed, if this error is a limit or follows from one. That it came after one is not enough."""
    if error is None:
        return None
    if members := [limit_behind(member) for member in members_of(error)]:
        return members[0] if all(members) else None
    passes_it_on = type(error).__module__.startswith("torch._dynamo") or _is_a_mismatch(error)
    return _limit_in(error) or limit_behind(error.__cause__ or (error.__context__ if passes_it_on else None))


def _limit_in(error: BaseException) -> str | None:
    kind, modules = type(error), modules_passed_by(error)
    if isinstance(error, SimulationLimitError | MissingFunctionError):
        return getattr(error, "needed", None)  # the likeness of a rank's exception has none, and has been judged
    if kind.__module__ == "torch._inductor.exc" or (
        kind.__name__ == "BackendCompilerFailed" and getattr(error, "backend_name", None) == "inductor"
    ):
        return "Inductor"
    if kind is NotImplementedError and type(error.__cause__).__name__.endswith("RemoteTraceback"):  # a pool's worker
        return _limit_in_words(str(error))
    if isinstance(error, ModuleNotFoundError):
        return "Triton" if (error.name or "").partition(".")[0] == "triton" else None
    if any(module.startswith(("triton.runtime.driver", "triton.backends.")) for module in modules):
        return "Triton"
    if kind.__name__ == "AcceleratorError" and getattr(error, "error_code", None) in _NO_DRIVER:
        return _DRIVER
    if kind.__name__ in ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded"):
        return MANAGEMENT_LIBRARY
    if isinstance(error, AttributeError) and modules[-1:] != ["ctypes"]:
        is_binding = error.obj is sys.modules.get("torch._C", ...) and GPU_BINDING.match(error.name or "")
        return f"torch._C.{error.name}" if is_binding else None
    is_torchs_kind = kind.__module__.startswith("torch") or isinstance(
        error, RuntimeError | TypeError | ValueError | BufferError | OSError | ImportError | AttributeError
    )
    return _limit_in_words(str(error)) if is_torchs_kind and is_raised_by_torch(error) else None


def _limit_in_words(text: str) -> str | None:
    """The shim's limits come as torch's own errors, and TorchScript and `spawn` pass ours on as text."""
    text = text.rpartition("Traceback (most recent call last)")[2]
    if ours := _OUR_MESSAGE.search(text):
        return ours[1]
    if part := _GPU_BUILDS_PART.search(text):
        return f"{next(filter(None, part.groups()))}, which only torch's GPU builds have"
    return next((needed for needed, words in _TORCHS_WORDS.items() if re.search(words, text)), None)


def _is_a_mismatch(error: BaseException) -> bool:
    """Whether `pytest.raises` or `assertRaisesRegex` has raised it, about the exception that it caught."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        frame.f_code.co_name == "__exit__"
        and str(frame.f_globals.get("__name__")).startswith(("_pytest.", "unittest."))
        for frame in frames[-2:]
    )
