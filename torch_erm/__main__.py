"""`python -m torch_erm`."""

import sys

from torch_erm.cli import main

if __name__ == "__main__":
    sys.exit(main())
