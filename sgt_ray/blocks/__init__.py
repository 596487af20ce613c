"""The output format. Nothing here imports Ray or torch."""
