"""The same as `posjax compile_for_tpu`; `--help` lists the flags."""

import sys

from posjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["compile_for_tpu", *sys.argv[1:]]))
