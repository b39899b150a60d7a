"""The same as `posjax explain`; `--help` lists the flags."""

import sys

from posjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["explain", *sys.argv[1:]]))
