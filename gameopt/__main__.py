"""`python -m gameopt`."""

from gameopt.cli import main

raise SystemExit(main())
