"""Evaluation of detections against labels: metrics, tables and the HTML report."""
