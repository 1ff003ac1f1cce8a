"""Runs several work folders in one set of processes, since the imports take far longer than a tiny job."""

import os
import sys
from pathlib import Path

from tuneyard.spec.workfolder import WorkFolder
from tuneyard.training import program
from tuneyard.training.process import StopSwitch

if __name__ == "__main__":
    for folder in map(WorkFolder, map(Path, sys.argv[1:])):
        if (ended := program.run(folder, StopSwitch(folder))).failure:
            print(folder.root, ended.failure.traceback, flush=True)
            os._exit(1)
    os._exit(0)
