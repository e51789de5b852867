"""Results, run reports, the fleet, and every way of showing them."""
