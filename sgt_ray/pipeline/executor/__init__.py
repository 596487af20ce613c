"""Running the steps' jobs on Ray."""
