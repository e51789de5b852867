"""Calls into torch, for processes that are meant to use a device. Importing a module here imports torch."""
