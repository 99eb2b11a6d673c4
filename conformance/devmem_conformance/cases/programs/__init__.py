"""Compiled programs and their pools."""
