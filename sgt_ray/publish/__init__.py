"""Putting a finished output on the Hugging Face Hub."""
