"""One run: its results, its journal, its report and its summary."""
