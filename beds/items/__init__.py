"""Items, and the sources that they are drawn from."""
