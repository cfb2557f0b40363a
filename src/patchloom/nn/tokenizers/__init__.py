"""Each tokenizer turns one kind of input into `Tokens`."""
