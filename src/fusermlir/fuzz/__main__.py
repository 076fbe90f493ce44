"""`python -m fusermlir.fuzz`"""

import sys

from fusermlir.fuzz.campaign import main

if __name__ == "__main__":
    sys.exit(main())
