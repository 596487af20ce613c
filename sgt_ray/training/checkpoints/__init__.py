"""A run's checkpoints: writing, reading and choosing among them."""
