"""Results and inventories as text, documents and the fleet matrix."""
