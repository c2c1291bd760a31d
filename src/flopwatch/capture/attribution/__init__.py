"""Which module and which phase a call belongs to."""
