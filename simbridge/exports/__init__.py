"""A scene in the formats of other simulators and viewers."""
