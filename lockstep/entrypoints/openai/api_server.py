"""`python -m lockstep.entrypoints.openai.api_server`: another name for `lockstep serve`."""

import sys

from lockstep.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
