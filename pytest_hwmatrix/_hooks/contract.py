"""Checks `--hw-expect` before any test runs."""

from pytest_hwmatrix._hooks.engine import Engine
from pytest_hwmatrix._model.contract import Contract
from pytest_hwmatrix._select.contract import (
    Term,
    backends_meant,
    breaches,
    check_names,
    expected_backends,
)


def check_contract(engine: Engine, terms: list[Term]) -> Contract:
    check_names(terms, engine.known_backends)
    found = breaches(terms, engine.inventory)
    if not found and any(term.subject == "smoke" for term in terms):
        from pytest_hwmatrix._hooks.smoke_items import run_smoke_test
        from pytest_hwmatrix._smoke.text import smoke_breaches

        runs = [run_smoke_test(engine, backend) for backend in backends_meant(terms, engine.inventory)]
        engine.gate.reporter().smoke_runs += runs
        found = smoke_breaches(runs)
    return Contract(terms=engine.settings.expect or "", backends=tuple(expected_backends(terms)), breaches=tuple(found))
