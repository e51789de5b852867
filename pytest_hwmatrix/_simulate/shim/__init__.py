"""The C++ part of a simulated `cuda` or `mps`, its build, and what torch has recorded about the real ones."""
