"""The synthetic scene, its bags, and the demo's output."""
