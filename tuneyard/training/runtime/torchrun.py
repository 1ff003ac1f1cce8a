"""A program that is torchrun, but ends as its first failed rank did."""

import os
import signal
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main() -> None:
    try:
        run.main()
    except ChildFailedError as error:
        # Its traceback is only of torchrun, and would bury the rank's own in the job's log.
        if (code := error.get_first_failure()[1].exitcode) == -signal.SIGKILL:
            os.kill(os.getpid(), signal.SIGKILL)
        sys.exit(code if code > 0 else 1)


if __name__ == "__main__":
    main()
