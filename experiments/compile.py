"""The same as `posjax compile`; `--help` lists the flags."""

import sys

from posjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["compile", *sys.argv[1:]]))
