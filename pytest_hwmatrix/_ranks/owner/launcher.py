"""Starts ranks: as fresh interpreters, or as forks of a template that has done their imports and touched no device."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from pytest_hwmatrix import _compat
from pytest_hwmatrix._model.backends import BACKENDS, spec_of
from pytest_hwmatrix._model.codec import FrozenDict, Json, encode
from pytest_hwmatrix._model.files import Scratch
from pytest_hwmatrix._model.inventory import Inventory
from pytest_hwmatrix._model.masks import masks_in_force
from pytest_hwmatrix._probe.host import is_installed
from pytest_hwmatrix._process.child import Child, Forker, interpreter_flags
from pytest_hwmatrix._process.environment import without_torchrun
from pytest_hwmatrix._ranks.coverage import settings_for_ranks
from pytest_hwmatrix._ranks.starting import variables_of_ranks
from pytest_hwmatrix._settings import Settings
from pytest_hwmatrix._state import Case
from pytest_hwmatrix._system import CAN_FORK_WORKERS, usable_cores
from pytest_hwmatrix._template import Template
from pytest_hwmatrix._vendors.lookup import real_vendor_of, vendor_of

_RANK_MODULE = "pytest_hwmatrix._ranks.rank.session"
# What a rank would otherwise import for itself, each time.
_TORCH_MODULES = (
    "torch",
    *(f"pytest_hwmatrix.{name}" for name in ("_ranks.group", "_ranks.rank.observer", "_torch.state")),
)
_LAUNCHER = pytest.StashKey["RankLauncher"]()


def launcher_of(config: pytest.Config, settings: Settings) -> "RankLauncher":
    if _LAUNCHER not in config.stash:
        config.stash[_LAUNCHER] = RankLauncher(config, settings)
    return config.stash[_LAUNCHER]


class _View(NamedTuple):
    """The test's devices as one rank sees them."""

    mask: dict[str, str]
    #: For each rank. One that shares its device sees no other.
    indices: list[int]
    #: If they are numbered anew.
    inventory: Json | None


class RankLauncher:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config, self._settings = config, settings
        self._template: Template | None = None
        self._own_folder: Scratch | None = None
        self._environment: dict[str, str] = {}
        # The same in all ranks, so that parameters drawn from a set come in the same order.
        self._hash_seed = str(int.from_bytes(os.urandom(3), "big"))
        self.remember_environment()
        config.add_cleanup(self._stop)

    def remember_environment(self) -> None:
        """Called after collection, so that what the parent's fixtures set later does not reach the ranks."""
        environment = without_torchrun(os.environ)
        environment.pop("PYTEST_CURRENT_TEST", None)
        if not environment.get("PYTHONHASHSEED", "").isdigit():
            environment["PYTHONHASHSEED"] = self._hash_seed
        if self._template is not None and _read_on_import(environment) != _read_on_import(self._environment):
            # A test module has set a variable, which torch or a preloaded module may read on import.
            self._template.stop()
            self._template = None
        self._environment = environment

    def warm_up(self) -> None:
        runs_here = not (self._config.option.collectonly or self._settings.plan or "TORCHELASTIC_RUN_ID" in os.environ)
        unforkable = [
            spec.module for name, spec in BACKENDS.items() if spec.module and not real_vendor_of(name).is_fork_safe()
        ]
        if runs_here and not any(map(is_installed, unforkable)):
            self._start_template()

    def new_folder(self, prefix: str) -> Path:
        base = _compat.base_temp(self._config)
        if base is None:
            self._own_folder = self._own_folder or Scratch()
            base = self._own_folder.path
        return Path(tempfile.mkdtemp(prefix=prefix, dir=base))

    def start(self, inventory: Inventory, case: Case, world_size: int | None, folder: Path) -> list[Child]:
        """Without a `world_size`, one process that sees the devices as this one does."""
        backend, size, leased = case.backend, world_size or 1, case.verdict.devices
        workers = _compat.worker_count(self._config)
        environment = dict(self._environment)
        threads = environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // (size * workers))))
        if case.is_distributed:
            own = variables_of_ranks(inventory, backend, leased[:size], self._settings.probe_timeout)
        else:
            own = [vendor_of(backend).binding(inventory, leased[0], is_rank=False)]
        job: dict[str, Any] = {
            "args": self._arguments(),
            "argv": sys.argv,
            "options": {"randomly_seed": self._config.getoption("randomly_seed", None)},
            "inventory": encode(inventory),
            "backend": backend,
            "preload": self._settings.preload,
            "world_size": world_size,
            "collective": case.collective(inventory),
            "init_group": case.is_distributed and case.marked.init_group,
            "folder": str(folder),
            "threads": int(threads) if threads.isdigit() else None,
            "coverage": settings_for_ranks(),
        }
        if case.verdict.shares_devices:
            views = [self._view(inventory, case, [index], repeats=size) for index in leased]
        else:
            views = [self._view(inventory, case, leased)] * size
        forker, children = self.forker(inventory), []
        for rank, (variables, view) in enumerate(zip(own, views, strict=True)):
            place = {"rank": rank, "local_rank": int(variables.get("LOCAL_RANK", 0)), "index": view.indices[rank]}
            for_accelerate = _for_accelerate(backend, view.indices[rank]) if case.is_distributed else {}
            child = Child(
                f"{_RANK_MODULE}:main",
                job
                | place
                | {
                    "indices": view.indices,
                    "masked_inventory": view.inventory,
                    "hides_gpus": backend == "cpu" and bool(view.mask),
                },
                environment | view.mask | variables | for_accelerate,
                forker=forker,
                spawn=self._settings.start_method == "spawn",
                flags=interpreter_flags(),
                cwd=str(self._config.invocation_params.dir),
            )
            children.append(child)
        return children

    def _view(self, inventory: Inventory, case: Case, devices: Sequence[int], repeats: int = 1) -> _View:
        vendor = vendor_of(case.backend)
        if case.backend == "cpu" and case.is_distributed and (mask := _hiding_gpus(inventory, self._environment)):
            return _View(mask, list(devices), None)
        mask = vendor.mask_for_ranks(inventory, devices, self._environment) if case.is_distributed else {}
        is_bound_to_a_core = case.is_distributed and vendor.renumbers_ranks_device()
        if not (mask or is_bound_to_a_core):
            return _View(mask, list(devices) * repeats, None)
        narrowed = seen_through(inventory, case.backend, devices, mask)
        return _View(mask, list(range(len(devices))) * repeats, encode(narrowed))

    def _stop(self) -> None:
        if self._template is not None:
            self._template.stop()
        if self._own_folder is not None:
            self._own_folder.close()

    @property
    def notice(self) -> str | None:
        """Why `hw_preload` was no one-time cost, if it was not."""
        reason = self._template.failure if self._template else None
        return reason and f"ranks start as fresh interpreters, which is slower: {reason}"

    def forker(self, inventory: Inventory) -> Forker | None:
        # One vendor's package is loaded into every process, whichever backend the test is for.
        if inventory.import_breakers or not all(vendor_of(name).is_fork_safe() for name in inventory.present()):
            return None
        self._start_template()
        return self._template.forker(self._settings.probe_timeout) if self._template else None

    def _start_template(self) -> None:
        if self._template is None and CAN_FORK_WORKERS and self._settings.start_method == "auto":
            modules = [*(_TORCH_MODULES if is_installed("torch") else ()), _RANK_MODULE, *self._settings.preload]
            self._template = Template(modules, self._environment, interpreter_flags())

    def _arguments(self) -> list[str]:
        invocation = self._config.invocation_params
        args = [str(arg) for arg in invocation.args]
        end = args.index("--") if "--" in args else len(args)
        plugins = [f"-p{plugin}" for plugin in invocation.plugins or () if isinstance(plugin, str)]
        # A preloaded module may be a pytest plugin, whose asserts then can't be rewritten.
        return [*args[:end], *plugins, "-Wignore::pytest.PytestAssertRewriteWarning", *args[end:]]


def _read_on_import(environment: Mapping[str, str]) -> dict[str, str]:
    """Leave out our own variables, and the one that torch sets whenever its compiler is imported."""
    ignored = ("HWMATRIX_", "TORCHINDUCTOR_CACHE_DIR")
    return {name: value for name, value in environment.items() if not name.startswith(ignored)}


def _for_accelerate(backend: str, index: int) -> dict[str, str]:
    """Otherwise a bare `Accelerator()` takes LOCAL_RANK for its device's index, and ignores ranks on the CPU."""
    # That is also how it is told to use gloo, which is all that some simulated devices have.
    on_cpu = {"ACCELERATE_USE_CPU": "true"} if spec_of(backend).collective == "gloo" else {}
    return {"ACCELERATE_TORCH_DEVICE": vendor_of(backend).own_device_string(index), **on_cpu}


def _hiding_gpus(inventory: Inventory, environment: Mapping[str, str]) -> dict[str, str]:
    """For ranks on the CPU, in which libraries would otherwise choose NCCL. Windows has no empty variables."""
    gpus = [name for name in inventory.present() if spec_of(name).device_string == "cuda"]
    return {
        variable: "-1"
        for name in gpus
        for variable in (spec_of(name).masks[0], *masks_in_force(name, environment))
        if not variable.startswith("ROCR")  # torch refuses a mask of HIP's that is longer than this one
    }


def seen_through(inventory: Inventory, backend: str, indices: Sequence[int], mask: Mapping[str, str]) -> Inventory:
    """Cards and links stay, as a mask does not hide those."""
    found, new_index = inventory.backend(backend), {index: position for position, index in enumerate(indices)}
    devices = {device.index: device for device in found.devices}
    peers = [sorted(map(new_index.__getitem__, pair)) for pair in found.peers or () if set(pair) <= new_index.keys()]
    narrowed = dataclasses.replace(
        found,
        devices=tuple(dataclasses.replace(devices[index], index=new_index[index]) for index in indices),
        faulty=(),
        unused=(),
        peers=None if found.peers is None else tuple((one, other) for one, other in peers),
    )
    return dataclasses.replace(
        inventory,
        backends=FrozenDict({**inventory.backends, backend: narrowed}),
        masks=FrozenDict({**inventory.masks, **mask}),
    )
