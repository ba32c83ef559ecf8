"""Decide whether a GPU may be used. Whatever could crash or hang in the driver runs in a child process."""
