"""Watches a model run, and turns what it sees into a Report."""
