"""The same as `posjax build_dataset`; `--help` lists the flags."""

import sys

from posjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["build_dataset", *sys.argv[1:]]))
