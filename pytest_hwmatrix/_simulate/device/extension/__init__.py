"""A device under a name that torch leaves to extensions, such as `npu`. It is all Python, and needs no compiler."""
