"""What is known of a model before its weights load: its architecture, tokenizer and chat template."""
