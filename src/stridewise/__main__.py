"""`python -m stridewise` is the `stridewise` command."""

import sys

from stridewise.cli import main

if __name__ == "__main__":
    sys.exit(main())
