"""The scikit-learn faces of `xnas.subspace`."""
