"""Passes that rewrite a traced kernel in simpler terms, so that a dialect is only a table."""
