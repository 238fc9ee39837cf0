"""`python -m sdgraph` is the `sdgraph` command."""

import sys

from sdgraph.cli import main

if __name__ == "__main__":
    sys.exit(main())
