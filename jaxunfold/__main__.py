import sys

from jaxunfold.cli import main

sys.exit(main())
