"""The part-based family of Mottaghi, Ranganathan and Yuille (2011)."""
