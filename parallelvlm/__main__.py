import sys

from parallelvlm.cli import main

if __name__ == "__main__":
    sys.exit(main())
