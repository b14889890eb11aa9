"""Scores per domain."""
