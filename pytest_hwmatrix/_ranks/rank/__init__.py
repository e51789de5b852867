"""In a rank: its pytest session, and what watches a test there."""
