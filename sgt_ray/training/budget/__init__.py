"""What `sgt plan CONFIG` says: a run's size, memory and hours, by arithmetic alone."""
