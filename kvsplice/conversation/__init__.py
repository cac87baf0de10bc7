"""A conversation: its messages, its tokens, and the ways in which its cache may be reused."""
