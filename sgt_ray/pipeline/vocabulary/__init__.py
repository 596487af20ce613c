"""A recipe's text and its tokenizer: training one, comparing several, and checking one."""
