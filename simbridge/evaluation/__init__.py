"""Run policies on the same episodes, and rank them."""
