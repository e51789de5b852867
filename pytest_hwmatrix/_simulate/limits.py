"""What the simulation can't do, and how to tell that from a failure: by an exception's type, and by who raised it."""

import re
import sys
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from pytest_hwmatrix._model.errors import direct_causes, is_raised_by_torch, message_of, modules_passed_by, root_causes
from pytest_hwmatrix._simulate.installed_torch import declared_bindings
from pytest_hwmatrix._simulate.log import LOG

#: What is needed, for the limits that are met in several places.
OTHER_LAYOUTS = "sparse, nested or quantized tensors"
CAPABILITIES = "the capabilities of a device"
MANAGEMENT_LIBRARY = "the GPU's management library"
HALF_KERNEL = "a half-precision kernel that the CPU lacks"
_EXTENSION = "a compiled CUDA extension"
_DRIVER = "the CUDA driver"

_OUR_MESSAGE = re.compile(r"needs ([^;\n]+); the simulation lacks it")
#: In a traceback that has become text, this comes before an exception's message.
_EXCEPTION_NAME = re.compile(r"^(?:[\w.]*Error: )+", re.MULTILINE)
#: The names in `torch._C` that lead to a GPU's runtime.
GPU_BINDING = re.compile(
    r"_(cuda|cudnn|mps|xpu|nccl|nvtx|gds)|_(host|graph_pool|rocm)_|_(scatter|gather|broadcast)(_out|_coalesced)?$"
)
#: The real runtime's codes for a stub, for no driver and for no card: all that it can find under the simulation.
_NO_DRIVER = (34, 35, 100)
_MISSING_IMPORT = re.compile(r"cannot import name '(\w+)' from 'torch\._C")
_PLACEHOLDER = re.compile(r"Tried to instantiate dummy base class (\w+)|type (torch\.cuda\.\w+) not available")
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
_TORCHS_TYPES = (RuntimeError, TypeError, ValueError, BufferError, OSError, ImportError)


def reason_for(needed: str) -> str:
    return f"needs {needed}; the simulation lacks it"


class SimulationLimitError(NotImplementedError):
    """The simulation lacks something. That is logged, so it counts even if this is caught."""

    def __init__(self, needed: str) -> None:
        # DataParallel and DataLoader raise a worker's exception anew, from the text of its traceback.
        self.needed = [needed, *_OUR_MESSAGE.findall(needed)][-1]
        LOG.add("limit", self.needed)
        super().__init__(reason_for(self.needed))

    def __reduce__(self) -> tuple[Any, ...]:
        return SimulationLimitError, (self.needed,)


class MissingFunctionError(AttributeError):
    """A limit that is not logged, since libraries probe device modules with `hasattr`."""

    def __init__(self, needed: str) -> None:
        self.needed = needed
        super().__init__(reason_for(needed))

    def __reduce__(self) -> tuple[Any, ...]:
        return MissingFunctionError, (self.needed,)


def lacking(needed: str) -> Callable[..., NoReturn]:
    def raise_limit(*args: Any, **kwargs: Any) -> NoReturn:
        raise SimulationLimitError(needed)

    return raise_limit


class Limit(NamedTuple):
    """Something that the simulation lacks."""

    needed: str
    #: The simulation has raised it. Otherwise torch or a library has, for want of a real card.
    is_own: bool

    def counts(self, *, on_cpu: bool) -> bool:
        """Say whether it is a limit to a test. One on `cpu` would have had the others' errors anyway."""
        return self.is_own or not on_cpu


def limit_behind(error: BaseException, *, on_cpu: bool = False) -> str | None:
    """Return what is needed, if this error is a limit or was caused by one. That it came after one is not enough."""

    def is_limit(cause: BaseException) -> bool:
        limit = limit_in(cause)
        return limit is not None and limit.counts(on_cpu=on_cpu)

    causes = root_causes(error, is_limit, what_led_to)
    limit = limit_in(causes[0]) if causes else None
    return None if limit is None else limit.needed


def limit_in(error: BaseException) -> Limit | None:
    """Return the limit that this very exception is."""
    needed = _own_limit(error)
    if needed is not None:
        return Limit(needed, is_own=True)
    needed = _want_of_a_card(error)
    return None if needed is None else Limit(needed, is_own=False)


def what_led_to(error: BaseException) -> list[BaseException]:
    """Return an exception's direct causes, or else the exception that torch or the test framework turned into it."""
    causes = direct_causes(error)
    context = error.__context__
    if causes or context is None:
        return causes
    if _is_wrapped_by_the_compiler(error, context) or _is_a_mismatch(error, context):
        return [context]
    return []


def _own_limit(error: BaseException) -> str | None:
    """The shim's limits come as torch's own errors, and TorchScript and workers pass ours on as text."""
    if isinstance(error, SimulationLimitError | MissingFunctionError):
        return error.needed
    if not isinstance(error, RuntimeError) and type(error).__module__ != "torch.jit":
        return None
    # A pool's worker can't send the frames that tell who raised it, and `assertRaises` drops them.
    has_lost_its_frames = error.__traceback__ is None or type(error.__cause__).__name__.endswith("RemoteTraceback")
    if not is_raised_by_torch(error) and not (type(error) is NotImplementedError and has_lost_its_frames):
        return None
    ours = _OUR_MESSAGE.match(_headline(error))
    return ours[1] if ours else None


def _want_of_a_card(error: BaseException) -> str | None:
    """Return what torch or a library has missed, if that comes with a real card."""
    kind = type(error)
    modules = modules_passed_by(error)
    if isinstance(error, ModuleNotFoundError):
        return "Triton" if error.name == "triton" else None
    if kind.__module__ == "torch._inductor.exc" and kind.__name__ == "TritonMissing":
        return "Triton"
    if any(module.startswith(("triton.runtime.driver", "triton.backends.")) for module in modules):
        return "Triton"
    if kind.__name__ == "AcceleratorError" and getattr(error, "error_code", None) in _NO_DRIVER:
        return _DRIVER
    if kind.__name__ in ("NVMLError_LibraryNotFound", "NVMLError_DriverNotLoaded"):
        return MANAGEMENT_LIBRARY
    if isinstance(error, AttributeError) and modules[-1:] != ["ctypes"]:
        name = error.name or ""
        is_binding = error.obj is sys.modules.get("torch._C", ...) and GPU_BINDING.match(name)
        return f"torch._C.{name}" if is_binding and _is_real_binding(name, modules) else None
    if isinstance(error, (*_TORCHS_TYPES, AttributeError)) and is_raised_by_torch(error):
        return _want_in_torchs_words(_headline(error), modules)
    return None


def _want_in_torchs_words(headline: str, modules: list[str]) -> str | None:
    missing = _MISSING_IMPORT.match(headline)
    if missing and _is_real_binding(missing[1], modules):
        return f"{missing[1]}, which only torch's GPU builds have"
    placeholder = _PLACEHOLDER.match(headline)
    if placeholder:
        return f"{placeholder[1] or placeholder[2]}, which only torch's GPU builds have"
    return next((needed for needed, words in _TORCHS_WORDS.items() if re.search(words, headline)), None)


def _is_real_binding(name: str, modules: list[str]) -> bool:
    """Tell a name that a GPU build has from a misspelt one: torch itself has asked for it, or declares it."""
    is_torchs_own_call = bool(modules) and modules[-1].partition(".")[0] == "torch"
    return is_torchs_own_call or name in declared_bindings()


def _headline(error: BaseException) -> str:
    """Return the first line of the message itself. torch puts tracebacks and the user's source around it."""
    message = message_of(error)
    if "(most recent call last)" in message:
        message = _EXCEPTION_NAME.split(message)[-1]
    return message.partition("\n")[0]


def _is_wrapped_by_the_compiler(error: BaseException, context: BaseException) -> bool:
    """Say whether torch has caught `context`, and has raised an error of its compiler with `from None`."""
    is_compilers = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    catcher = next(iter(modules_passed_by(context)), "")
    return is_compilers and catcher.partition(".")[0] == "torch"


def _is_a_mismatch(error: BaseException, context: BaseException) -> bool:
    """Say whether `pytest.raises`, `assertRaisesRegex` or the like has raised `error` on catching `context`."""
    frames = list(traceback.walk_tb(error.__traceback__))
    # `__exit__` raises it, or the helper that it calls.
    for at in range(max(1, len(frames) - 2), len(frames)):
        frame = frames[at][0]
        is_frameworks = str(frame.f_globals.get("__name__")).startswith(("_pytest.", "unittest."))
        if not is_frameworks or frame.f_code.co_name != "__exit__":
            continue
        caught = context.__traceback__
        if caught is None:  # unittest drops the frames of what it has caught
            return True
        # One from before the `with` is only being handled around it.
        with_frame, with_line = frames[at - 1]
        return caught.tb_frame is with_frame and caught.tb_lineno >= with_line
    return False
