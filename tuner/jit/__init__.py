"""From a config to a checked callable: compiling, the numerical check, PyTorch's baselines."""
