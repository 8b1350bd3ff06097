"""A plot or a table of the user's own, in the style of the studies."""
