"""Change a stored scene without training it again."""
