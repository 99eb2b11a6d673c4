"""The one path from an operator to a device, for eager calls and for programs."""
