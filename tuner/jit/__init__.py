"""From a config to a checked callable: compiling, loading and the numerical check."""
