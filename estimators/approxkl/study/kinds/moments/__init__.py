"""`kind = "moments"`: `simulate` on every pair, at every batch size."""
