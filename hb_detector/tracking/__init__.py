"""Track ids for detections, and a correlation tracker for single objects."""
