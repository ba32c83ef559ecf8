"""`python -m simbridge` is the `simbridge` command."""

from simbridge.cli.main import main

if __name__ == "__main__":
    main()
