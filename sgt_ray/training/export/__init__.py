"""A model as the files that transformers or llama.cpp loads."""
