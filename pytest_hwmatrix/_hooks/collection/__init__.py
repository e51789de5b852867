"""Which cases a test gets, in which order they run, and the list of them all."""
