"""A config goes in, and a table and figures come out."""
