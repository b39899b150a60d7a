"""The same as `posjax report`; `--help` lists the flags."""

import sys

from posjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["report", *sys.argv[1:]]))
