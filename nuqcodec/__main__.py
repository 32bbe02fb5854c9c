"""Runs the command line as `python -m nuqcodec`."""

from nuqcodec.cli import main

raise SystemExit(main())
