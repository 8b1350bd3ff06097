"""A module for each kind of study."""
