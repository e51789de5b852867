"""Keeps the environment's secrets out of our files, which get posted on pull requests."""

import functools
import os
import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(r"token|key|secret|passw(or)?d|passphrase|credential", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
#: Values such as those of TOKENIZERS_PARALLELISM and MAX_TOKENS, which would garble every message.
_HARMLESS = re.compile(r".{0,3}|true|false|none|\d{1,5}", re.IGNORECASE)
_ENVIRON = re.compile(r"environ\(\{(?:.*\}\)|.*)")
#: So many characters of a secret in a row give it away. Next to a cut that pytest has made, fewer do.
_PIECE, _PIECE_AT_A_CUT = 12, 4
_SHORTEST_IN_AN_ID = 8
_LONGEST_TEXT = 10_000
_MARK = "***"
#: The fields of a report that hold free text.
_TEXTS = frozenset(
    {"reason", "problem", "incomplete_reason", "breaches", "import_breakers", "remedy", "notes", "warnings"}
)
NAMES = (
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE", "NCCL_NVLS_ENABLE"),
    *("NCCL_IGNORE_DISABLED_P2P", "NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_NET", "NCCL_ALGO"),
    *("NCCL_PROTO", "NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"),
    *("TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
)


class Secrets:
    def __init__(self, environment: Mapping[str, str]) -> None:
        named = [environment[name].strip() for name in environment if _SECRET_NAME.search(name)]
        in_urls = [found for value in environment.values() for found in _URL_PASSWORD.findall(value)]
        self._values = [value for value in {*named, *in_urls} if not _HARMLESS.fullmatch(value)]
        # A key's path shares its start with many others.
        long = [value for value in self._values if len(value) >= _PIECE and not os.path.isabs(value)]
        self._pieces = {value[at : at + _PIECE] for value in long for at in range(len(value) - _PIECE + 1)}
        self.conceal = functools.cache(self._conceal)

    def conceal_in(self, part: Any, field: str = "") -> Any:
        """A copy of a report, or of a part of one."""
        if isinstance(part, dict):
            return {
                key: self.conceal_in(value, field if field in _TEXTS else key)
                if isinstance(value, str | dict | list)
                else value
                for key, value in part.items()
            }
        if isinstance(part, list):
            return [self.conceal_in(each, field) for each in part]
        if field in ("nodeid", "test") and isinstance(part, str):
            return self.conceal_in_id(part)
        return self.conceal(part) if field in _TEXTS and isinstance(part, str) else part

    def conceal_in_id(self, nodeid: str) -> str:
        """Only in its parameters, and only whole values: an id has to stay the same on every runner."""
        name, bracket, parameters = nodeid.partition("[")
        for value in self._values:
            if len(value) >= _SHORTEST_IN_AN_ID:
                parameters = parameters.replace(value, _MARK)
        return name + bracket + parameters

    def _conceal(self, text: str) -> str:
        text = _ENVIRON.sub("environ(...)", text[:_LONGEST_TEXT])
        spans = [
            (at, at + _PIECE)
            for at in range(len(text) if self._pieces else 0)
            if text[at : at + _PIECE] in self._pieces
        ]
        for value in self._values:
            whole = re.escape(value) if len(value) >= _SHORTEST_IN_AN_ID else rf"(?<!\w){re.escape(value)}(?!\w)"
            spans += [found.span() for found in re.finditer(whole, text)]
        for cut in re.finditer(r"\.\.\.", text):
            for value in self._values:
                for size in range(_PIECE_AT_A_CUT, _PIECE):
                    if text.endswith(value[:size], 0, cut.start()):
                        spans.append((cut.start() - size, cut.start()))
                    if text.startswith(value[-size:], cut.end()):
                        spans.append((cut.end(), cut.end() + size))
        parts: list[str] = []
        done = 0
        for start, end in sorted(spans):
            if start > done or not parts:
                parts += [text[done:start], _MARK]
            done = max(done, end)
        return "".join([*parts, text[done:]])


def collective_settings(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: environment[name] for name in NAMES if name in environment}
