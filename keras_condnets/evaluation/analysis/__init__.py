"""Plots of how a model's features depend on the domain."""
