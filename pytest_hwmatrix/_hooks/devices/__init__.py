"""A test and its devices: where it runs, its lease, its faults and memory, and the fixtures that follow it."""
