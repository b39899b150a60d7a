"""The same as `posjax bound`; `--help` lists the flags."""

import sys

from posjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["bound", *sys.argv[1:]]))
