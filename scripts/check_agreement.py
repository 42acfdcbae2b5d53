"""Check that the formulations agree: the same as `linearbench check`."""

import sys

from linearbench.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))
