"""Forecasts of text generation under each layout, and the search among them."""
