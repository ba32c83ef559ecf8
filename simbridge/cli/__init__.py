"""The `simbridge` command: one module for each subcommand."""
