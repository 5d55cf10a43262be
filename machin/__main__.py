"""`python -m machin`."""

from machin.cli import main

if __name__ == "__main__":
    main()
