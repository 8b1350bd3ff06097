"""Tables and numbers in LaTeX and Markdown. Nothing here knows a study."""
