"""What options ask for before any test: their values are checked, and the contract is enforced."""

from pytest_hwmatrix._hooks.gate import Gate
from pytest_hwmatrix._model.backends import BACKENDS, check_name


def start(gate: Gate) -> None:
    """Raises `InputError`. Probes only if an option needs the answer, since a suite may use no marker."""
    settings = gate.settings
    if settings.report and gate.reports_here:
        from pytest_hwmatrix._report.output import check_writable

        for path in gate.reporter().paths:
            check_writable(path)
    terms = []
    if settings.expect is not None:
        from pytest_hwmatrix._select.contract import parse_contract

        terms = parse_contract(settings.expect)
    known = _Known(gate)
    for name in settings.backends:
        check_name(name, known)
    if settings.tolerances:
        from pytest_hwmatrix._select.numerics import parse_tolerances

        parse_tolerances(settings.tolerances, known)
    if terms or settings.smoke or settings.report or settings.plan or settings.simulate or settings.only:
        engine = gate.engine()
        if gate.reports_here:
            gate.reporter().begin()
        if terms and gate.reports_here:
            engine.enforce(terms)


class _Known(list[str]):
    """Backend names beyond the table. Looks at the machine only for a name that is not listed."""

    def __init__(self, gate: Gate) -> None:
        super().__init__(gate.settings.extra_backends)
        self._gate = gate

    def __contains__(self, name: object) -> bool:
        return name in BACKENDS or super().__contains__(name) or name in self._gate.engine().inventory.backends
