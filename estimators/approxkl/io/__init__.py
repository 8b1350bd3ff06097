"""Reading and recording real log-probs."""
