"""`python -m fusermlir.fuzz`"""

import os
import sys

from fusermlir.fuzz.campaign import main

if __name__ == "__main__":
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        status = 1
    sys.exit(status)
