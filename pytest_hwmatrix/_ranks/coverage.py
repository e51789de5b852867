"""Lines that only a rank runs count in the coverage that pytest's own process is measuring."""

import sys
from pathlib import Path
from typing import Any

from pytest_hwmatrix._model.codec import Json

_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _current() -> Any:
    return sys.modules["coverage"].Coverage.current() if "coverage" in sys.modules else None


def settings_for_ranks() -> Json | None:
    measuring = _current()
    if measuring is None:
        return None
    options = {name: measuring.get_option(f"run:{name}") for name in _OPTIONS}
    return {"config_file": measuring.config.config_file or False, **options}


def start_in_rank(settings: Json, folder: str) -> Any:
    import coverage

    measuring = coverage.Coverage(data_file=str(Path(folder, "coverage")), data_suffix=True, **settings)
    measuring.set_option("run:disable_warnings", ["no-data-collected", "module-not-imported", "module-not-measured"])
    measuring.start()
    return measuring


def collect_from_ranks(folder: Path) -> None:
    measuring = _current()
    if measuring is None:
        return
    import coverage

    for path in folder.glob("coverage.*"):
        if not path.name.endswith("-journal"):
            data = coverage.CoverageData(str(path))
            data.read()
            measuring.get_data().update(data)
