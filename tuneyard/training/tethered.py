"""`python -m tuneyard.training.tethered MODULE ...`: runs a module such as torchrun, to die with its parent."""

import runpy
import sys

from tuneyard.training.process import die_with_parent

if __name__ == "__main__":
    die_with_parent()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
