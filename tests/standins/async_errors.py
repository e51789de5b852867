"""Gives simulated `sim` an error that shows at a later wait, like that of a kernel whose launch has returned.

Import it before any test runs: the plugin takes a function that is replaced during a test for a mock.
"""

import torch

_waits_to_fail = 0
_synchronize = torch.sim.synchronize


def poison(times=10**6):
    global _waits_to_fail
    _waits_to_fail = times


def synchronize(device=None):
    global _waits_to_fail
    if _waits_to_fail:
        _waits_to_fail -= 1
        raise RuntimeError("device-side assert triggered")
    _synchronize(device)


torch.sim.synchronize = synchronize
