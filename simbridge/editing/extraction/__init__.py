"""Make a movable object from a part of a stored scene that the user selects, without the original scan."""
