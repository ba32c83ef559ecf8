"""Manipulation tasks. Each has a success rule, a distribution of initial states and a scripted expert."""
