"""Metric position and size of detections."""
