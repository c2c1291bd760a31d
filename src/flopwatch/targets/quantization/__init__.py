"""Stores the weights of a target in fewer bits."""
