"""Plots of what a model's features make of domains."""
