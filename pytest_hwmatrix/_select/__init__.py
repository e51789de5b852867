"""Turns a test's requirements and an inventory into cases and verdicts, mostly by pure functions."""
