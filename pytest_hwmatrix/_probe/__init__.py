"""Detection: readers in child processes, raw readings to an inventory, and the cache."""
