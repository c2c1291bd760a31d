"""Forecasts for a cluster: one recorded step of the model, laid out over ranks and timed."""
