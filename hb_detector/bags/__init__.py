"""Read, salvage and write ROS bags, without ROS."""
