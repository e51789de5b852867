"""What a probe has found, and the inventory that this makes for one run.

Hardware that was never set up is broken only where it was meant to be used. That depends on the run's options and
variables, so it is decided here, after the cache.
"""

import dataclasses
from collections.abc import Mapping

from pytest_hwmatrix._model.codec import FrozenDict, empty_mapping
from pytest_hwmatrix._model.inventory import Backend, Inventory
from pytest_hwmatrix._model.terms import expected_backends, parse_terms
from pytest_hwmatrix._settings import Settings

# tox hides CI, and passes it on under the last of these names.
_CI_VARIABLES = ("CI", "BUILD_NUMBER", "TF_BUILD", "__TOX_ENVIRONMENT_VARIABLE_ORIGINAL_CI")
_SLURM_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Survey:
    """What a probe has found. It holds for every run on this machine, and is what the cache keeps."""

    #: In this inventory, hardware that was never set up is absent.
    inventory: Inventory
    #: The backends that have such hardware, as they are where it was meant to be used.
    if_meant: Mapping[str, Backend] = empty_mapping()
    #: The backends of which this container was given both a card's node and the driver's library.
    passed_to_container: tuple[str, ...] = ()


def inventory_for(survey: Survey, settings: Settings, environment: Mapping[str, str]) -> Inventory:
    """Make the inventory of a run that has these options and variables."""
    backends = dict(survey.inventory.backends)
    meant = [name for name in survey.if_meant if _is_meant(name, survey, settings, environment)]
    if not meant:
        return survey.inventory
    broken = [name for name in meant if survey.if_meant[name].status == "broken"]
    candidates = settings.backends or survey.inventory.present()
    others = [name for name in candidates if name not in broken]
    way_out = f"or pass --hw-backends={','.join(others or ['cpu'])} to run without it"
    for name in meant:
        backends[name] = survey.if_meant[name]
        if name in broken:
            backends[name] = dataclasses.replace(backends[name], reason=f"{backends[name].reason}, {way_out}")
    return dataclasses.replace(survey.inventory, backends=FrozenDict(backends))


def _is_meant(backend: str, survey: Survey, settings: Settings, environment: Mapping[str, str]) -> bool:
    """Whether this run was meant to use a backend's hardware: in CI, or where a scheduler or container gives it."""
    if _is_left_out(backend, settings):
        return False
    is_ci = any(environment.get(name, "").lower() not in ("", "false") for name in _CI_VARIABLES)
    has_slurms_cards = any(environment.get(name) for name in _SLURM_VARIABLES)
    return is_ci or has_slurms_cards or backend in survey.passed_to_container


def _is_left_out(backend: str, settings: Settings) -> bool:
    """Whether `--hw-backends` or the contract says that the run is for other backends."""
    if settings.backends and backend not in settings.backends:
        return True
    if settings.expect is None:
        return False
    terms = parse_terms(settings.expect)
    promised = expected_backends(terms)
    if backend in promised:
        return False
    return bool(promised) or any(term.subject == backend for term in terms)  # as in cuda==0
