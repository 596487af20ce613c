"""The place that a build writes to, and the manifest that completes it."""
