"""Run the command line as `python -m hb_detector`."""

from hb_detector.cli.main import main

main()
