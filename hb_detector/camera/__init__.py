"""Camera intrinsics and distortion."""
