"""The `simbridge` command line: its entry point, its subcommands and their shared options."""
