"""Bouchard and Triggs' hierarchical model. Symbols are those of their slides' "Density Model"."""
