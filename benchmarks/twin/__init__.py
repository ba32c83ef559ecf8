"""The twin test, in which MuJoCo stands in for a real workspace that simbridge knows only from recordings."""
