"""Tables in, charts and findings out. Nothing here samples, or knows a distribution."""
