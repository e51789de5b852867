"""Leases on cards, shared by every pytest process on the host."""
