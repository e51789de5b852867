"""Lines that only a rank runs count in the coverage that pytest's own process is measuring."""

import sys
from pathlib import Path
from typing import Any

from pytest_hwmatrix._model.codec import Json

_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _current() -> Any:
    """Return the `coverage.Coverage` that is measuring this process, if there is one."""
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


def settings_for_ranks() -> Json | None:
    """Return the arguments with which a rank measures as this process does, or None if it does not measure."""
    measurement = _current()
    if measurement is None:
        return None
    options = {name: measurement.get_option(f"run:{name}") for name in _OPTIONS}
    return {"config_file": measurement.config.config_file or False, **options}


def start_in_rank(settings: Json, folder: str) -> Any:
    """Start measuring into a file in the team's folder, and return the `coverage.Coverage`."""
    import coverage

    measurement = coverage.Coverage(data_file=str(Path(folder, "coverage")), data_suffix=True, **settings)
    measurement.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"])
    measurement.start()
    return measurement


def collect_from_ranks(folder: Path) -> None:
    """Add what a team has measured to this process's data."""
    measurement = _current()
    if measurement is None:
        return
    import coverage

    for path in folder.glob("coverage.*"):
        if not path.name.endswith("-journal"):
            data = coverage.CoverageData(str(path))
            data.read()
            measurement.get_data().update(data)
