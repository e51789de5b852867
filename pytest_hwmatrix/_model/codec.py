"""Frozen dataclasses to and from JSON values. Unknown fields are ignored, so documents may gain fields.

We do not use msgspec. Its import takes several times as long as this module's, and would be part of every marked run.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

from pytest_hwmatrix._model.errors import InputError

T = TypeVar("T")
Json = dict[str, Any]
#: It takes a JSON value and that value's path in the document, which an error names.
_Decoder = Callable[[Any, str], Any]


class FrozenDict(dict[str, T]):
    """A read-only dict. Unlike `MappingProxyType`, it can be hashed, copied and pickled."""

    def _reject_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this mapping is read-only")

    __setitem__ = _reject_change
    __delitem__ = _reject_change
    __ior__ = _reject_change
    clear = _reject_change
    pop = _reject_change
    popitem = _reject_change
    setdefault = _reject_change
    update = _reject_change

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def empty_mapping() -> Any:
    """Return the default for a dataclass's `Mapping` field."""
    return dataclasses.field(default_factory=FrozenDict)


def encode(value: Any) -> Any:
    """Convert a value to JSON values. Those have exact builtin types, which is also all that xdist can send."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}


def decode(kind: type[T], value: object, where: str = "") -> T:
    """Convert a JSON value to `kind`. A value of the wrong shape raises `InputError`, which names the field."""
    return typing.cast(T, _decoder(typing.cast(Any, kind))(value, where))


def _expect(value: Any, kinds: tuple[type, ...], wanted: str, where: str) -> Any:
    """Return the value if it has exactly one of these types, and otherwise raise `InputError`."""
    if type(value) not in kinds:
        found = "null" if value is None else type(value).__name__
        raise InputError(f"{where.lstrip('.') or 'the document'} should be {wanted}, not {found}")
    if type(value) is int and abs(value) >= 1 << 64:
        raise InputError(f"{where.lstrip('.')} is too large a number")
    return value


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    """Return the function that decodes values of a type."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _dataclass_decoder(kind)
    if origin in (types.UnionType, typing.Union):
        return _union_decoder(arguments)
    if origin is typing.Literal:
        return functools.partial(_decode_literal, arguments)
    if origin is tuple:
        return functools.partial(_decode_tuple, arguments)
    if origin is Mapping:
        return functools.partial(_decode_mapping, _decoder(arguments[1]))
    accepted = (int, float) if kind is float else (kind,)
    return lambda value, where: _expect(value, accepted, kind.__name__, where)


def _decode_mapping(decode_item: _Decoder, value: Any, where: str) -> Any:
    _expect(value, (dict,), "an object", where)
    return FrozenDict((key, decode_item(item, f"{where}.{key}")) for key, item in value.items())


def _dataclass_decoder(kind: Any) -> _Decoder:
    """Return the decoder of a dataclass. Only its fields without a default have to be present."""
    fields = dataclasses.fields(kind)
    decoders = {field.name: _decoder(typing.cast(Any, field.type)) for field in fields}
    required = [field.name for field in fields if not _has_default(field)]

    def decode_fields(value: Any, where: str) -> Any:
        _expect(value, (dict,), "an object", where)
        for name in required:
            if name not in value:
                raise InputError(f"{where}.{name} is missing".lstrip("."))
        present = {name: decoder(value[name], f"{where}.{name}") for name, decoder in decoders.items() if name in value}
        return kind(**present)

    return decode_fields


def _has_default(field: "dataclasses.Field[Any]") -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING


def _union_decoder(members: tuple[Any, ...]) -> _Decoder:
    """Return a decoder that tries each member in turn. If none fits, it raises the last one's error."""
    *others, last = [_decoder(member) for member in members if member is not type(None)]

    def decode_member(value: Any, where: str) -> Any:
        if value is None and type(None) in members:
            return None
        for member in others:
            try:
                return member(value, where)
            except InputError:
                continue
        return last(value, where)

    return decode_member


def _decode_literal(choices: tuple[Any, ...], value: Any, where: str) -> Any:
    if value not in choices:
        raise InputError(f"{where.lstrip('.')} should be one of {', '.join(choices)}, not {value!r:.60}")
    return value


def _decode_tuple(kinds: tuple[Any, ...], value: Any, where: str) -> Any:
    _expect(value, (list,), "a list", where)
    if kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(value)
    if len(kinds) != len(value):
        raise InputError(f"{where.lstrip('.')} should have {len(kinds)} entries, not {len(value)}")
    return tuple(_decoder(kinds[index])(item, f"{where}[{index}]") for index, item in enumerate(value))
