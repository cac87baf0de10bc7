"""`audit suite`: built-in cases with known answers, on which policies are compared."""
