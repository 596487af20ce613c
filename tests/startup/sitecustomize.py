"""Every Python that a test starts runs this. Each imports Ray or torch, and lives for seconds."""

import atexit
import gc

gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)  # Or its exit searches all those objects for cycles.
