"""Writers of one image's prediction, one for each kind of output."""
