"""Images of detections and of models."""
