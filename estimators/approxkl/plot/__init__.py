"""A chart as data, and its drawing. Nothing here knows a study."""
