"""Rules that judge one document at a time."""
