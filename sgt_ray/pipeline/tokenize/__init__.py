"""Shards to cached token shards."""
