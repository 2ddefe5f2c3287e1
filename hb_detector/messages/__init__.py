"""Convert ROS messages to and from arrays and detections, without importing ROS."""
