"""Holds the forecasts of `flopwatch plan` against published runs."""
