"""Camera observations: splat rendering, camera placement, goal markers and visual domain randomization."""
