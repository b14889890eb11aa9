"""Reading an image, whatever its format."""
