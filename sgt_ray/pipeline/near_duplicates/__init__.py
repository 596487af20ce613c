"""Finding the documents that share most of their text with an earlier one."""
