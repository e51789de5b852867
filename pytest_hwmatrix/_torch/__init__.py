"""The modules that import torch. pytest's own process loads them only after the user's code has imported it."""

# First, and here: torch's autoload may load the simulated device, which needs this package's modules whole.
import torch  # noqa: F401
