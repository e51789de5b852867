"""In pytest's own process: starting ranks, watching them, and keeping them for the next test."""
