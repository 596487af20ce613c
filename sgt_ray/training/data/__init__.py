"""Blocks and files of rows to batches."""
