"""Opens what earlier releases stored. Their reports say some things only in words, which are read here alone."""

import re

from pytest_hwmatrix._model.codec import Json

_CRASH = re.compile(
    r"pytest was killed or crashed|worker '.*' crashed|"
    r"(the test's process|ranks? \d).* (without a result|timed out after)"
)


def upgraded(report: Json) -> Json:
    """Adds the fields to a report that lacks them, in place. Whoever reads it says what else is wrong with it."""
    results = report.get("results")
    if "scope" in report or not isinstance(results, list):
        return report
    files = set()
    for result in results:
        if isinstance(result, dict) and isinstance(test := result.get("test"), str):
            files.add(test.partition("::")[0])
            if test.startswith("hwmatrix::smoke["):
                result["smoke"] = True
            if isinstance(reason := result.get("reason"), str):
                result.update(_fields_in(reason, result.get("outcome")))
    is_whole = report.get("complete") and not report.get("narrowed")
    report["scope"] = {"whole": [f"{file}::" for file in sorted(files)] if is_whole else []}
    return report


def _fields_in(reason: str, outcome: object) -> Json:
    if outcome == "skipped" and reason.startswith("xfailed in "):
        return {"xfailed_early": True}
    if outcome == "skipped" and reason.startswith("listed as skip in "):
        return {"known": "skip", "category": "excluded"}
    if outcome not in ("failed", "error"):
        return {}
    if reason.startswith("[XPASS(strict)]"):
        return {"unexpected_pass": True}
    return {"crashed": True} if _CRASH.match(reason) else {}
