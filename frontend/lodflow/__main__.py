"""`python -m lodflow`."""

import sys

from lodflow.cli import main

if __name__ == "__main__":
    sys.exit(main())
