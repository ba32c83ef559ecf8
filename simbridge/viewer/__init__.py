"""A scene in the browser, through viser."""
