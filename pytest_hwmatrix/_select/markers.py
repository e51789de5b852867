"""Markers to requirements. Arguments are checked by binding them to the signatures of `_MarkerReader`."""

import dataclasses
import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from pytest_hwmatrix._model.backends import BACKENDS, check_name, normalise
from pytest_hwmatrix._model.errors import InputError, did_you_mean
from pytest_hwmatrix._model.needs import Needs, WorldSize, dtype_name
from pytest_hwmatrix._model.words import parse_size
from pytest_hwmatrix._names import MARKERS
from pytest_hwmatrix._select.patterns import can_all_hold, check_arch, check_specifier, is_specifier

DEFAULT_TIMEOUT = 120.0
VERSIONED = ("torch", *dict.fromkeys(name for spec in BACKENDS.values() for name in spec.versions))


class Mark(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def args(self) -> tuple[Any, ...]: ...
    @property
    def kwargs(self) -> Mapping[str, Any]: ...


@dataclass(kw_only=True)
class Marked:
    """All that a test's markers say. `needs` leaves out the world size and dtype, which differ by case."""

    needs: Needs = dataclasses.field(default_factory=Needs)
    #: (backends, arguments for pytest's xfail)
    xfails: list[tuple[tuple[str, ...], dict[str, Any]]] = dataclasses.field(default_factory=list)
    dtypes: tuple[str, ...] = ()
    world_sizes: tuple[WorldSize, ...] = ()
    #: A list, even of one, puts the world size into the id.
    world_sizes_listed: bool = False
    timeout: float | None = None
    fresh: bool = False
    init_group: bool = True
    check_collectives: bool = True
    isolated: bool = False
    exclusive: bool = False


def read_markers(marks: Iterable[Mark], known_backends: Collection[str] = ()) -> Marked:
    """`marks` are closest first, as pytest lists them. Raises `InputError` for one that could never hold."""
    reader = _MarkerReader(known_backends)
    for mark in marks:
        read = getattr(reader, mark.name)
        try:
            try:
                inspect.signature(read).bind(*mark.args, **mark.kwargs)
            except TypeError as error:
                raise InputError(f"{error}.") from None
            read(*mark.args, **mark.kwargs)
        except InputError as error:
            raise InputError(f"{mark.name}: {error} The form is {MARKERS[mark.name][0]}.") from None
    _check_possible(reader.marked)
    return reader.marked


class _MarkerReader:
    def __init__(self, known_backends: Collection[str]) -> None:
        self.marked = Marked()
        self._known = known_backends

    def requires_backend(self, *backends: object) -> None:
        self._restrict(self._names(backends))

    def requires_accelerator(self) -> None:
        self._set(accelerator=True)

    def min_gpus(self, count: object) -> None:
        self._set(min_gpus=max(self._needs.min_gpus, _whole(count, least=1)))

    def max_gpus(self, count: object) -> None:
        limit, earlier = _whole(count, least=0), self._needs.max_gpus
        self._set(max_gpus=limit if earlier is None else min(limit, earlier))

    def requires_nvlink(self, count: object = 2) -> None:
        self._set(nvlink=max(2, self._needs.nvlink, _whole(count, least=1)))

    def requires_p2p(self, count: object = 2) -> None:
        self._set(p2p=max(2, self._needs.p2p, _whole(count, least=1)))

    def min_gpu_memory(self, size: object) -> None:
        self._set(memory_bytes=max(1, self._needs.memory_bytes, parse_size(size)))

    def requires_arch(self, **patterns: object) -> None:
        self._restrict(self._names(list(patterns)))
        pairs = [(normalise(name), _arch_pattern(normalise(name), text)) for name, text in patterns.items()]
        self._set(arch=(*self._needs.arch, *pairs))

    def requires_dtype(self, dtype: object, *more: object, native: object = False) -> None:
        pairs = [(dtype_name(each), _flag("native", native)) for each in (dtype, *more)]
        self._set(dtypes=(*self._needs.dtypes, *pairs))

    def requires_versions(self, **specifiers: object) -> None:
        if not specifiers:
            raise InputError("no version is named.")
        for name in specifiers:
            if name not in VERSIONED:
                hint = did_you_mean(name, list(VERSIONED))
                raise InputError(
                    f"unknown component {name!r}; {hint} Known: {', '.join(VERSIONED)}. "
                    "For a package, use requires_package."
                )
        pairs = [(name, check_specifier(specifier)) for name, specifier in specifiers.items()]
        self._set(versions=(*self._needs.versions, *pairs))

    def requires_package(self, package: object, *more: object) -> None:
        from pytest_hwmatrix._select.packages import check_requirement

        self._set(packages=(*self._needs.packages, *map(check_requirement, (package, *more))))

    def skip_backend(self, *backends: object, reason: object = None) -> None:
        why = _reason(reason) or "it is marked skip_backend"
        self._set(skips=(*self._needs.skips, *((name, why) for name in self._names(backends))))

    def xfail_backend(
        self, *backends: object, reason: object = None, strict: object = None, raises: object = None
    ) -> None:
        names = self._names(backends)
        arguments: dict[str, Any] = {"reason": _reason(reason) or f"expected to fail on {', '.join(names)}"}
        if strict is not None:  # otherwise the project's own default applies
            arguments["strict"] = _flag("strict", strict)
        if raises is not None:
            arguments["raises"] = _exceptions(raises)
        self.marked.xfails.append((names, arguments))

    def hw_dtypes(self, dtype: object, *more: object) -> None:
        names = tuple(dict.fromkeys(map(dtype_name, (dtype, *more))))
        self.marked.dtypes = tuple(name for name in self.marked.dtypes or names if name in names)
        if not self.marked.dtypes:
            raise InputError("repeated markers intersect, and these have no dtype in common.")

    def hw_distributed(
        self,
        world_size: object = 2,
        *,
        timeout: object = DEFAULT_TIMEOUT,
        fresh: object = False,
        init_group: object = True,
        collective: object = None,
        check_collectives: object = True,
    ) -> None:
        listed = isinstance(world_size, list | tuple)
        given = world_size if isinstance(world_size, list | tuple) else [world_size]
        sizes: list[WorldSize] = ["all" if size == "all" else _whole(size, least=1) for size in given]
        if not sizes:
            raise InputError("the list of world sizes is empty.")
        seconds, renew = _seconds(timeout), _flag("fresh", fresh)
        joins, checks = _flag("init_group", init_group), _flag("check_collectives", check_collectives)
        library = _library(collective)
        if not self.marked.world_sizes:  # the closest marker wins
            self.marked.init_group, self.marked.check_collectives = joins, checks
            self._set(collective=library)
            self.marked.world_sizes, self.marked.world_sizes_listed = tuple(dict.fromkeys(sizes)), listed
            self.marked.timeout, self.marked.fresh = seconds, renew

    def hw_isolated(self, *, timeout: object = DEFAULT_TIMEOUT) -> None:
        seconds = _seconds(timeout)
        self.marked.isolated = True
        self.marked.timeout = self.marked.timeout or seconds

    def hw_exclusive(self) -> None:
        self.marked.exclusive = True

    @property
    def _needs(self) -> Needs:
        return self.marked.needs

    def _set(self, **changes: Any) -> None:
        self.marked.needs = dataclasses.replace(self._needs, **changes)

    def _names(self, given: Sequence[object]) -> tuple[str, ...]:
        if not given or not all(isinstance(name, str) for name in given):
            raise InputError(f"it takes one or more backend names, each a string; got {tuple(given)!r}.")
        names = tuple(dict.fromkeys(normalise(str(name)) for name in given))
        for name in names:
            check_name(name, self._known)
        return names

    def _restrict(self, names: tuple[str, ...]) -> None:
        earlier = self._needs.backends or names
        common = tuple(name for name in earlier if name in names)
        if not common:
            raise InputError(
                f"no backend is both {' or '.join(earlier)} and {' or '.join(names)}. "
                "Repeated markers intersect; to allow either, name both in one marker."
            )
        self._set(backends=common)


def _whole(value: object, *, least: int) -> int:
    if type(value) is not int or value < least:
        raise InputError(f"{value!r} is not a whole number of {least} or more.")
    return value


def _seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 10**6:
        raise InputError(f"timeout={value!r} is not a number of seconds, above 0 and up to a million.")
    return float(value)


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name}={value!r} is neither True nor False.")
    return value


def _library(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and normalise(value).isidentifier()):
        raise InputError(f'collective={value!r} is not the name of one library, such as "gloo".')
    return value and normalise(value)


def _reason(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise InputError(f"reason={value!r} is not a string.")
    return value


def _exceptions(value: object) -> object:
    kinds = value if isinstance(value, tuple) else (value,)
    classes = all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds)
    if not classes and not callable(getattr(value, "matches", None)):  # pytest.RaisesExc and RaisesGroup
        raise InputError(f"raises={value!r} is not an exception class or a tuple of them.")
    return value


def _arch_pattern(backend: str, pattern: object) -> str:
    if not isinstance(pattern, str) or not pattern.strip():
        raise InputError(f"{backend}={pattern!r} is neither a specifier nor a glob.")
    pattern = pattern.strip()
    check_arch(backend, pattern)
    return check_specifier(pattern) if is_specifier(pattern) else pattern


def _check_possible(marked: Marked) -> None:
    needs = marked.needs
    if needs.backends and not any(map(needs.allows, needs.backends)):
        demand = "requires_nvlink needs cuda" if needs.nvlink else "its other markers need an accelerator"
        _refuse(f"it is limited to {' or '.join(needs.backends)}, but {demand}")
    ranks = max((size for size in marked.world_sizes if isinstance(size, int)), default=1)
    least = max(needs.device_count, ranks)
    if needs.max_gpus is not None and needs.max_gpus < least and not needs.allows("cpu"):
        _refuse(f"it needs {least} or more accelerator devices, but max_gpus allows {needs.max_gpus}")
    for pairs in (needs.versions, needs.arch):
        for name in dict(pairs):
            patterns = [pattern for other, pattern in pairs if other == name]
            if not can_all_hold(patterns):
                _refuse(f"nothing matches {name} {' and '.join(patterns)}")


def _refuse(why: str) -> NoReturn:
    raise InputError(f"no machine could run this test: {why}. Remove or relax one of the markers.")
