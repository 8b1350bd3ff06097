"""The KL in training: what a penalty descends, what a recipe logs, and the hook for TRL."""
