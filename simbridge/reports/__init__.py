"""The scene report with its renders and viewpoints, and the plots of a scan's camera path."""
