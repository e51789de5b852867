"""`hwmatrix doctor`: each check is a pure function of the observations."""
