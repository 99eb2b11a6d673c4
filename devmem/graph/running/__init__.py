"""Gives a schedule its memory, constants and addresses, and hands it to a driver."""
