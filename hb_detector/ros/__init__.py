"""ROS 2 nodes and bag replay. No other package imports rclpy."""
