"""Register color to depth: estimate the color camera's intrinsics, offset and time lag from the scan."""
