"""Results as they are printed in a terminal."""
