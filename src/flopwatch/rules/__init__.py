"""What a call costs. Needs no torch."""
