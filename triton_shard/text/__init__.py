"""Text to tokens and back: the tokenizer, chat templates, the incremental detokenizer and the stop matcher."""
