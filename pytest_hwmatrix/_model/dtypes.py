"""Names of dtypes, and how well a device supports one."""

from pytest_hwmatrix._model.errors import InputError, did_you_mean

NATIVE = "native"
EMULATED = "emulated"
#: The device computes in it, but whether in hardware could not be read.
SUPPORTED = "supported"
UNSUPPORTED = "unsupported"

FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
DTYPES = (
    *("float32", "float64", "float16", "bfloat16", "complex64", "complex128"),
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *FLOAT8,
)

_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "fp16": "float16",
    "bf16": "bfloat16",
    "cfloat": "complex64",
    "cdouble": "complex128",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}


def dtype_name(dtype: object) -> str:
    """The canonical name of a string or `torch.dtype`, without importing torch."""
    if not isinstance(dtype, str) and type(dtype).__module__ != "torch":
        raise InputError(f"{dtype!r} is not a dtype; give a name such as 'bfloat16', or a torch.dtype.")
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        raise InputError(f"unknown dtype {name!r}; {did_you_mean(name, list(DTYPES))} Known: {', '.join(DTYPES)}.")
    return name
