"""A rank's exception as plain data, and a likeness of it for the plugins that judge by type, text or cause."""

import functools
import sys
import traceback

from pytest_hwmatrix._model.codec import Json

_CHAIN_LIMIT = 10
_TEXT_LIMIT = 10_000


def describe(error: BaseException | None) -> list[Json]:
    """The exception, and then those that led to it."""
    chain: list[Json] = []
    while error is not None and len(chain) < _CHAIN_LIMIT:
        chain.append(
            {
                "classes": [[kind.__module__, kind.__qualname__] for kind in type(error).__mro__[:-1]],
                "text": _text(error),
                "has_cause": error.__cause__ is not None,
            }
        )
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return chain


def rebuild(chain: list[Json]) -> BaseException:
    first, *earlier = chain
    error = _likeness(first["classes"], first["text"])
    if earlier:
        setattr(error, "__cause__" if first["has_cause"] else "__context__", rebuild(earlier))
    return error


def _text(error: BaseException) -> str:
    try:
        return str(error)[:_TEXT_LIMIT]
    except Exception:  # the test's own __str__; its failure is reported all the same
        return "<exception str() failed>"


def _likeness(classes: list[list[str]], text: str) -> BaseException:
    """An instance of the nearest class that this process has loaded. No constructor runs, and nothing is imported."""
    module, name = classes[0]
    members: dict[str, object] = {
        "__module__": module,
        "__str__": lambda _: text,
        "__repr__": lambda _: f"{name}({text!r})",
    }
    members["__getattr__"] = object.__getattribute__  # its own may delegate to something that the constructor sets
    # pytest's own outcomes expect attributes that only their constructors set.
    for kind in filter(None, (loaded_class(*each) for each in classes if not each[0].startswith("_pytest."))):
        try:
            is_exact = module == "builtins" and kind.__name__ == name and kind.__str__ is BaseException.__str__
            made: type[BaseException] = kind if is_exact else type(name.rpartition(".")[2], (kind,), members)
            error = made.__new__(made, text)
            traceback.format_exception_only(error)
            return error
        except Exception:  # it can't be subclassed, or can't be shown without its constructor; a base class may do
            continue
    return Exception(text)


def loaded_class(module: str, name: str) -> type[BaseException] | None:
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return found if isinstance(found, type) and issubclass(found, BaseException) else None
