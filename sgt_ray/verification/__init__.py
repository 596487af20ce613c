"""`sgt verify`: checking an output against its manifest, and against its sources."""
