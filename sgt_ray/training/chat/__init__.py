"""Conversations, and prompts with their answers, to ids."""
