"""A device type that is built into torch, `cuda` or `mps`, on top of the shim."""
