"""The C-family renderer, and a table for each language that it writes."""
