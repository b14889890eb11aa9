"""Readers of labels, masks and points."""
