"""A runner's promise, and how it was broken."""

from typing import NamedTuple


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
