import sys

from perfd.cli import main

sys.exit(main())
