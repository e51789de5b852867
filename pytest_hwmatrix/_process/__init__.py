"""Start, watch and clean up child processes, for the probe, the smoke test and the ranks."""
