"""Draw the plots and pages of stored runs: the same as `linearbench report`."""

import sys

from linearbench.cli import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
