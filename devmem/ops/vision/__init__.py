"""Image operators. They give OpenCV's answers, and the same integers on every device."""
