"""Whitened HOG templates: their training, scan and alignment."""
