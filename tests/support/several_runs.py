"""Trains with each list of arguments in a JSON list. Importing torch once for all saves most of a test's time."""

import json
import sys

from gspo_trainer.cli.commands import train_command

if __name__ == "__main__":
    for arguments in json.loads(sys.argv[1]):
        train_command(arguments)
