"""The hb-detector command."""
