"""Exchange with other libraries. `Device` and `Tensor` have the public methods."""
