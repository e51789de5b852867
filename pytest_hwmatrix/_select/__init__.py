"""Requirements and an inventory to cases and verdicts. Pure functions."""
