"""The one meaning of the kernel language."""
