"""From queries to a job: a prefix tree of tokens, its order of passes, and the plain values to run."""
