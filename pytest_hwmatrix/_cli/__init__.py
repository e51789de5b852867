"""The `hwmatrix` command, one module per subcommand."""
