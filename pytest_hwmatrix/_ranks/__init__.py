"""Running one test on several ranks: the processes, and one verdict from their results."""
