"""The collective smoke test."""
