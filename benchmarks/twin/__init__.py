"""The twin test, in which MuJoCo stands in for a real workspace that simbridge knows only from recordings."""

import os

# MuJoCo reads this on import. Without a display, Mesa draws on the CPU.
os.environ.setdefault("MUJOCO_GL", "egl")
os.environ.setdefault("EGL_PLATFORM", "surfaceless")
