"""Kernels for images. An image is a matrix whose rows hold their pixels' channels in turn."""
