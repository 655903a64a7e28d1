"""`python -m attncheck`."""

from attncheck.cli import main

main()
