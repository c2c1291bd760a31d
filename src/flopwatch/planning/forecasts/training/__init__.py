"""Forecasts of a training step under each layout, and the search among them."""
