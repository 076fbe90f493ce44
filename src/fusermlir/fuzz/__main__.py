"""`python -m fusermlir.fuzz`"""

from fusermlir.fuzz.campaign import main
from fusermlir.fuzz.command import run_command

if __name__ == "__main__":
    run_command(main)
