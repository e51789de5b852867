"""A runner's promise, and how it was broken."""

import operator
import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pytest_hwmatrix._model.backends import NVIDIA, check_name, spec_of
from pytest_hwmatrix._model.errors import InputError
from pytest_hwmatrix._model.inventory import Inventory, describe_fault
from pytest_hwmatrix._model.masks import describe_masks, masks_in_force
from pytest_hwmatrix._model.needs import Needs
from pytest_hwmatrix._model.words import are_present, count_of, parse_size
from pytest_hwmatrix._select.verdict import judge

_TERM = re.compile(r"([a-z][a-z0-9_]*)(?:(>=|==)(.+))?")
_FORMS = (
    "Terms are B, B>=N, B==N, nvlink, nvlink>=N, memory>=SIZE, package:NAME and smoke, "
    "as in 'cuda>=2,nvlink,memory>=40GB,package:flash-attn>=2.5'."
)
_COMPARISONS = {">=": operator.ge, "==": operator.eq}


class Breach(NamedTuple):
    promised: str
    found: str
    cause: str

    def __str__(self) -> str:
        return f"promised {self.promised}; found {self.found}. Likely cause: {self.cause}"


class Contract(NamedTuple):
    terms: str
    #: Some test has to run on each.
    backends: tuple[str, ...]
    breaches: tuple[Breach, ...]

    def to_json(self) -> dict[str, object]:
        return {"terms": self.terms, "breaches": list(map(str, self.breaches))}


class Term(NamedTuple):
    text: str
    #: A backend, "nvlink", "memory", "package" or "smoke".
    subject: str
    comparison: str = ">="
    amount: int = 1
    requirement: str = ""

    @property
    def names_backend(self) -> bool:
        return self.subject not in ("nvlink", "memory", "package", "smoke")


def parse_contract(text: str) -> list[Term]:
    # The comma in "package:triton>=3,<4" does not end a term.
    terms = [_parse_term(written.strip()) for written in re.split(r",(?!\s*[<>=!~])", text) if written.strip()]
    if not terms:
        raise InputError(f"--hw-expect has no terms. {_FORMS}")
    return terms


def _parse_term(written: str) -> Term:
    if package := re.fullmatch(r"(?i)package\s*:(.*)", written):
        from pytest_hwmatrix._select.packages import check_requirement

        return Term(written, "package", requirement=check_requirement(package[1].strip()))
    match = _TERM.fullmatch(re.sub(r"\s*(>=|==)\s*", r"\1", written.lower()))
    term = _term_of(written, *match.groups()) if match else None
    if term is None:
        raise InputError(f"--hw-expect has no term {written!r}. {_FORMS}")
    return term


def _term_of(written: str, subject: str, comparison: str | None, amount: str | None) -> Term | None:
    if subject == "package":
        return None
    if subject == "memory":
        return Term(written, subject, amount=parse_size(amount)) if comparison == ">=" else None
    if comparison is None or amount is None:
        return Term(written, subject, amount=2 if subject == "nvlink" else 1)
    if subject == "smoke" or not re.fullmatch("[0-9]{1,6}", amount):
        return None
    count = int(amount)
    if (comparison, count) == (">=", 0):
        raise InputError(f"--hw-expect: {written!r} holds on every machine. Drop it, or ask for {subject}>=1 or more.")
    if subject == "nvlink" and (comparison != ">=" or count < 2):
        return None
    return Term(written, subject, comparison, count)


def check_names(terms: list[Term], known: Collection[str]) -> None:
    for term in terms:
        if term.names_backend:
            try:
                check_name(term.subject, known)
            except InputError as error:
                raise InputError(f"{error} For a package, write package:{term.text}.") from None


def expected_backends(terms: list[Term]) -> list[str]:
    """Those on which some test has to run."""
    named = [term.subject for term in terms if term.names_backend and term.amount]
    return list(dict.fromkeys(named + [NVIDIA for term in terms if term.subject == "nvlink"]))


def backends_meant(terms: list[Term], inventory: Inventory) -> list[str]:
    """Those that `memory` and `smoke` speak of: the ones named, or else the machine's accelerators."""
    return expected_backends(terms) or [name for name in inventory.present() if name != "cpu"] or ["cpu"]


def breaches(terms: list[Term], inventory: Inventory) -> list[Breach]:
    """Of every term but `smoke` and packages, which take a process to judge."""
    if inventory.evidence != "real":
        option = "--hw-simulate" if inventory.evidence == "simulated" else "--hw-plan"
        cause = f"{option} is on, and only real hardware meets a contract. Drop one of the two options."
        promised = ",".join(term.text for term in terms)
        return [Breach(promised=promised, found=f"a {inventory.evidence} machine", cause=cause)]
    return [breach for term in terms for breach in _breaches_of(term, terms, inventory)]


def package_breaches(terms: list[Term], timeout: float) -> Iterator[Breach]:
    """Each is imported in a child, which a half-built one may crash or hang."""
    for term in terms:
        if term.subject != "package":
            continue
        from pytest_hwmatrix._process.child import NoAnswerError, ask
        from pytest_hwmatrix._select import packages

        if (lack := packages.lack_of(term.requirement)) is not None:
            found = lack.found.removeprefix("found ") if lack.category == "insufficient" else f"that {lack.found}"
            yield Breach(term.text, found, "the job's install step, or its image, has changed.")
            continue
        try:
            error = ask(f"{packages.__name__}:answer_about_import", term.requirement, os.environ, timeout)["error"]
            trouble = error and f"raises {error}"
        except NoAnswerError as how:
            trouble = str(how)
        if trouble:
            yield Breach(term.text, f"that its import {trouble}", "it was built for another torch. Reinstall it.")


def _breaches_of(term: Term, terms: list[Term], inventory: Inventory) -> Iterator[Breach]:
    if term.names_backend:
        backend = inventory.backend(term.subject)
        count = len(backend.devices)
        if backend.status == "broken" or not _COMPARISONS[term.comparison](count, term.amount):
            found = count_of(count, f"usable {term.subject} device")
            yield Breach(promised=term.text, found=found, cause=_why_that_count(term, inventory))
    elif term.subject == "nvlink":
        yield from _unmet(term, Needs(nvlink=term.amount), NVIDIA, inventory, "a missing or loose bridge")
    elif term.subject == "memory":
        accelerators = [name for name in backends_meant(terms, inventory) if name != "cpu"]
        if not accelerators:
            yield Breach(promised=term.text, found="no accelerator", cause="the job is on the wrong runner.")
        for name in accelerators:
            needs = Needs(memory_bytes=term.amount, min_gpus=len(inventory.backend(name).devices))
            yield from _unmet(term, needs, name, inventory, "other cards than planned, or MIG slices")


def _unmet(term: Term, needs: Needs, backend: str, inventory: Inventory, suspicion: str) -> Iterator[Breach]:
    verdict = judge(needs, backend, inventory)
    finding = (verdict.reason or "").partition("; ")[2]
    if verdict.category == "insufficient":
        found = finding.removeprefix("found ") if finding.startswith("found ") else f"that {finding}"
        yield Breach(promised=term.text, found=found, cause=f"{suspicion}, or the job is on the wrong runner.")
    elif verdict.category is not None:
        yield Breach(promised=term.text, found=f"no usable {backend} devices for it", cause=f"{finding}.")


def _why_that_count(term: Term, inventory: Inventory) -> str:
    name, backend = term.subject, inventory.backend(term.subject)
    cards, masks = inventory.cards_of(name), masks_in_force(name, inventory.masks)
    if backend.status != "available":
        return f"{backend.reason}."
    if len(backend.devices) > term.amount:
        return "the job is on a larger runner than planned, or its device mask is missing."
    if backend.faulty:
        return f"{describe_fault(inventory, name, backend.faulty[0])}."
    if masks:
        return f"{describe_masks(masks)} limits what the job sees."
    if len(cards) > len(backend.devices):
        return f"{are_present(len(cards), spec_of(name).hardware)}, but the container or the driver offers fewer."
    return "the job is on a smaller runner, or its container was given only some of the cards."
