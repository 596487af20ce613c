"""Shards to blocks: tokenize, plan, scatter, assemble."""
