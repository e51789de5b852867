"""What a row of the backend table can't say: a subclass of `Vendor` for each backend.

These modules import no torch, since plans and merges need none. Their methods are handed what they ask.
"""
