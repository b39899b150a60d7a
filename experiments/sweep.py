"""The same as `posjax sweep`; `--help` lists the flags."""

import sys

from posjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["sweep", *sys.argv[1:]]))
