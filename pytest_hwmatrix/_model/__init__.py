"""Frozen data and its JSON form. Standard library only."""
