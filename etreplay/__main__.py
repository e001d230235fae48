"""The `etreplay` process."""

import sys

from etreplay.cli.main import main
from etreplay.core.collector import exit_without_collecting


def run() -> None:
    exit_without_collecting()
    sys.exit(main())


if __name__ == "__main__":
    run()
