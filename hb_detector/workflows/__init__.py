"""Training, detection and evaluation on sources, for the command line, nodes and Python API."""
