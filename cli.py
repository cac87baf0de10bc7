"""Starts kvsplice's commands from a checkout."""

from kvsplice.commands import main

if __name__ == "__main__":
    main()
