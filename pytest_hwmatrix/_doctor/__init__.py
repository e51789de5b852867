"""`hwmatrix doctor`: a module per layer, and each check a pure function of the observations."""
