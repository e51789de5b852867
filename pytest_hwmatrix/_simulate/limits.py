"""What the simulation can't do, and how to tell that from a failure."""

import re
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from pytest_hwmatrix._model.errors import members_of
from pytest_hwmatrix._model.words import LACKS_IT

#: What is needed, for the limits that are met in several places.
OTHER_LAYOUTS = "sparse, nested or quantized tensors"
CAPABILITIES = "the capabilities of a device"
MANAGEMENT_LIBRARY = "the GPU's management library"

#: Limits that torch and others word themselves, where we can't step in: what is needed, and how it shows.
_BY_TEXT = {
    "Inductor": r"InductorError|TritonMissing|GPUTooOldForTriton|backend='inductor' raised",
    "Triton": r"No module named 'triton|active drivers|libcuda\.so cannot",
    "a compiled CUDA extension": r"CUDA_HOME|lib(cu\w+|nv\w+|\w+_cuda)\.so|[Nn]ot compiled with (GPU|CUDA) support",
    "a part of torch that only its GPU builds have": (
        r"'torch\._C' has no attribute '_(cuda|mps|nccl|host|scatter|gather|broadcast|nvtx|cudnn)|dummy base class|"
        r"cannot import name '\w+' from 'torch\._C|only available on CUDA|is only supported on CUDA|"
        r"type torch\.cuda\.\w+ not available|without ATen_cuda|not linked with support for|"
        r"DispatchStub: (missing kernel|unsupported device)|kernel not found|Cannot execute \w+\(\) without MPS"
    ),
    "a half-precision kernel that the CPU lacks": r"FFT doesn't support tensors|not implemented for 'ComplexHalf'",
    MANAGEMENT_LIBRARY: r"NVML Shared Library Not Found",
    "more memory than the host has": r"DefaultCPUAllocator: can't allocate",
    "a feature that torch keeps from devices written in Python": (
        r"PrivateUse1HooksInterface|Backend doesn't support|Unknown device type .* for Dlpack|"
        r"device \w+ nyi|Device \w+ not supported|Expected storage != nullptr"
    ),
}

#: The reasons of the limits that were raised since `take_raised`, in case a test has caught them.
_raised: list[str] = []
#: Further places that note one.
sources: list[Callable[[], str | None]] = []


class SimulationLimitError(NotImplementedError):
    def __init__(self, needed: str) -> None:
        _raised.append(f"needs {needed}{LACKS_IT}")
        super().__init__(_raised[-1])

    def __reduce__(self) -> tuple[Any, ...]:
        return NotImplementedError, self.args


def lacking(needed: str) -> Callable[..., NoReturn]:
    def raise_limit(*args: Any, **kwargs: Any) -> NoReturn:
        raise SimulationLimitError(needed)

    return raise_limit


def take_raised() -> str | None:
    reasons = [*_raised, *filter(None, (take() for take in sources))]
    _raised.clear()
    return next(iter(reasons), None)


def limit_behind(error: BaseException | None) -> str | None:
    """The reason for a skip, if this error or its cause is a limit. A failed assertion may quote anything."""
    if error is None or isinstance(error, AssertionError):
        return None
    text = "".join(traceback.format_exception_only(error))
    if ours := re.search(f"needs [^;\n]+{LACKS_IT}", text):
        return ours[0]
    for needed, pattern in _BY_TEXT.items():
        if re.search(pattern, text):
            return f"needs {needed}{LACKS_IT}"
    members = [limit_behind(member) for member in members_of(error)]
    return members[0] if members and all(members) else limit_behind(error.__cause__)
