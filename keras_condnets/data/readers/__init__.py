"""Readers that list a dataset's examples, one for each kind of source."""
