"""Checks, text, files and threads: what every other part stands on."""
