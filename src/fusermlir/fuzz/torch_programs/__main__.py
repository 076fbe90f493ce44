"""`python -m fusermlir.fuzz.torch_programs`"""

from fusermlir.fuzz.command import run_command
from fusermlir.fuzz.torch_programs.campaign import main

if __name__ == "__main__":
    run_command(main)
