"""`diagnose` and `watch` for multi-layer perceptrons with scikit-learn's interface."""
