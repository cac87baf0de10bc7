"""What `splice.py` runs on: passes, masks and decoding. These are shipped with it, under its rules."""
