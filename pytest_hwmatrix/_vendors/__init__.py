"""Each vendor's habits, as a subclass of `Vendor`. The facts that fit into a table are in `_model/backends.py`.

These modules import no torch, since plans and merges need none. A method that needs torch is handed it.
"""
