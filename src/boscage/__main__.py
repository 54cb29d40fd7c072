"""Run the `boscage` command as `python -m boscage`."""

from boscage.cli import main

if __name__ == "__main__":
    main()
