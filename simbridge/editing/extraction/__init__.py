"""Turn what a user points at into a movable object, using only the stored scene."""
