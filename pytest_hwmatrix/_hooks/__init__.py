"""The pytest side: the only code, besides `plugin`, that imports pytest."""
