"""`python -m lightning_scalegnn` is the `scalegnn` command."""

from lightning_scalegnn.cli import main

if __name__ == "__main__":
    main()
