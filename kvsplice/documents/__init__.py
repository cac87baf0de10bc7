"""A result as a document of blocks, and the renderers of those blocks. They know nothing of results."""
