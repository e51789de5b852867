"""The `hwmatrix` command."""
