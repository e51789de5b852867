"""Detects the hardware.

`gather.py` runs the readers in child processes, `assemble.py` makes a survey of their readings, and `detect.py` caches
that and gives a run its inventory.
"""
