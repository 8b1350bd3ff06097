"""The formulas, each tuned for one array library. Tests hold each to its readable formula."""
