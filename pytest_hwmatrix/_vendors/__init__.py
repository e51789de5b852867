"""What a row of the backend table can't say: one module per backend, under its name, with a subclass of `Vendor`.

These modules import no torch, since plans and merges need none. Their methods are handed what they ask.
"""
