"""From the files that engineers have to audit cases. Nothing here needs a tokenizer or torch."""
