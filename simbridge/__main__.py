"""Run the `simbridge` command as `python -m simbridge`."""

from simbridge.cli.main import main

if __name__ == "__main__":
    main()
