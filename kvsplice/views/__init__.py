"""Each result as one document, and the terminal, Markdown, LaTeX and HTML that render documents."""
