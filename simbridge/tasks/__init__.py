"""Tasks: random starts, a success rule and a scripted expert for each."""
