"""Forecasts a published inference run from its configuration alone."""
