"""`total_limit`: weights that do not fit the device pass through a window, from their file."""
