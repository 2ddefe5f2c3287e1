"""The page that `hb-detector label` serves."""
