"""Finding the documents that share most of their tokens with an earlier one."""
