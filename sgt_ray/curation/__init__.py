"""`sgt curate`: a recipe's sources to clean text, and a list of all that was dropped."""
