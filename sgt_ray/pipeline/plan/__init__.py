"""A place in the output for each document, worked out from lengths and hashes alone."""
