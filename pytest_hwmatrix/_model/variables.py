"""The variables through which the simulation reaches other processes. Each of them imports this module at its start."""

#: The folder with the entry point and the machine.
FOLDER_VARIABLE = "HWMATRIX_SIMULATED_SITE"
SHIM_VARIABLE = "HWMATRIX_SIMULATED_SHIM"
#: The folder in which a test's children note what they do. It is empty in our own workers.
FOLLOWED_VARIABLE = "HWMATRIX_SIMULATED_CHILDREN"
