"""What options promise of the machine, checked before any test: `--hw-expect` and `--hw-default-backend`."""

from pytest_hwmatrix._hooks.reporter import Reporter
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._select import contract
from pytest_hwmatrix._select.verdict import Cell
from pytest_hwmatrix._state import Context


def are_kept(context: Context, terms: list[contract.Term], reporter: Reporter) -> bool:
    """Tells the reporter what it has found. Raises `InputError`."""
    name = context.settings.default_backend
    lack = context.matrix.judge(Needs(), Cell(name)).reason if name else None
    if lack is not None:  # skipping a whole suite for want of its default backend would be green
        reporter.halt(f"--hw-default-backend={name} {lack}. Run `hwmatrix doctor`, or name another backend.")
    return (not terms or _meets(context, terms, reporter)) and lack is None


def _meets(context: Context, terms: list[contract.Term], reporter: Reporter) -> bool:
    contract.check_names(terms, context.known_backends)
    breaches, runs = contract.breaches(terms, context.inventory), []
    if not breaches and any(term.subject == "smoke" for term in terms):
        from pytest_hwmatrix._smoke.plugin import run_smoke_test
        from pytest_hwmatrix._smoke.results import smoke_breaches

        runs = [run_smoke_test(context, backend) for backend in contract.backends_meant(terms, context.inventory)]
        breaches = smoke_breaches(runs)
    backends = tuple(contract.expected_backends(terms))
    reporter.take_contract(contract.Contract(context.settings.expect or "", backends, tuple(breaches)), runs)
    return not breaches
