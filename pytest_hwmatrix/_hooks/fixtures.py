"""The fixtures. Every pytest run loads this module, so each fixture imports what it needs itself."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import pytest

from pytest_hwmatrix._model.errors import InputError

if TYPE_CHECKING:
    from pytest_hwmatrix._hooks.engine import Engine
    from pytest_hwmatrix._hooks.gate import Gate
    from pytest_hwmatrix._model.inventory import Inventory
    from pytest_hwmatrix._model.rank import Rank


def _engine(request: pytest.FixtureRequest) -> "Engine":
    return cast("Gate", request.config.pluginmanager.get_plugin("hwmatrix-gate")).engine()


@pytest.fixture(scope="session")
def hw_device(request: pytest.FixtureRequest) -> str:
    """The test's device, such as "cuda:0". The test gets a case per backend, and wider fixtures can use it."""
    return _engine(request).running_case("hw_device").device


@pytest.fixture(scope="session")
def hw_devices(request: pytest.FixtureRequest) -> tuple[str, ...]:
    """As many devices as the test's markers ask for, which meet them together."""
    return _engine(request).running_case("hw_devices", "devices").devices


@pytest.fixture(scope="session")
def hw_dtype(request: pytest.FixtureRequest) -> Any:
    """One of the `torch.dtype`s of the hw_dtypes marker; float32 without it."""
    name = _engine(request).running_case("hw_dtype", "dtype").dtype
    import torch

    return getattr(torch, name)


@pytest.fixture(scope="session")
def hw_inventory(request: pytest.FixtureRequest) -> "Inventory":
    """The machine's backends, devices, links and versions."""
    return _engine(request).inventory


@pytest.fixture(scope="session")
def hw_assert_close(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`torch.testing.assert_close` across devices, with the hw_tolerances of the backend and dtype."""
    from pytest_hwmatrix._hooks.cases import CASE
    from pytest_hwmatrix._select.numerics import parse_tolerances, tolerance_for
    from pytest_hwmatrix._torch.closeness import Limits, assert_close

    engine = _engine(request)
    tolerances = parse_tolerances(engine.settings.tolerances, engine.known_backends)

    def backend_of(device_type: str) -> str:
        """The test's own comes first, as its result has often been moved to the CPU by now."""
        case = engine.gate.item.stash.get(CASE, None) if engine.gate.item else None
        present = (
            name for name in engine.inventory.present() if engine.inventory.backend(name).device_string == device_type
        )
        return (case and case.backend) or next(present, device_type)

    def limits_for(backend: str, dtype: str) -> Limits | None:
        found = tolerance_for(tolerances, backend, dtype)
        return found and Limits(found.rtol, found.atol, f"the hw_tolerances line {found.line!r}")

    return functools.partial(assert_close, backend_of, limits_for)


@pytest.fixture(scope="session")
def hw_expected(request: pytest.FixtureRequest) -> Callable[[Mapping[str, Any]], Any]:
    """Picks the most specific entry of `{"cuda>=9.0": a, "cuda": b, "default": c}` for the test's device."""
    from pytest_hwmatrix._select.numerics import pick_expected

    engine = _engine(request)

    def pick(entries: Mapping[str, Any]) -> Any:
        __tracebackhide__ = True
        case = engine.running_case("hw_expected")
        backend, index = case.backend or "", case.verdict.devices[case.own]
        arch = next(device.arch for device in engine.inventory.backend(backend).devices if device.index == index)
        try:
            return pick_expected(entries, backend, arch, engine.known_backends)
        except InputError as error:
            raise LookupError(str(error)) from None

    return pick


@pytest.fixture
def hw_accelerate(request: pytest.FixtureRequest) -> Iterator[Any]:
    """A new `accelerate.Accelerator` on the test's device. Its global state is reset afterwards."""
    from pytest_hwmatrix._probe.packages import is_installed

    engine = _engine(request)
    device = engine.running_case("hw_accelerate").device
    if not is_installed("accelerate"):
        pytest.fail(
            "hw_accelerate needs accelerate, which is not installed. Run `pip install accelerate`.", pytrace=False
        )
    from pytest_hwmatrix._torch.accelerate import new_accelerator

    with new_accelerator(device, engine.rank.collective if engine.rank else None) as accelerator:
        yield accelerator


@pytest.fixture
def hw_rank(request: pytest.FixtureRequest) -> "Rank":
    """In a distributed test: rank, local_rank, world_size, device, collective and shared_path."""
    rank = _engine(request).rank
    if rank is None:
        pytest.fail("hw_rank exists only in a distributed test. Add @pytest.mark.hw_distributed.", pytrace=False)
    return rank
