"""Frames of bags, videos and images, and the matching of labels to them."""
