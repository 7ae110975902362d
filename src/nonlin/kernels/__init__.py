"""`KernelSpec` and the transforms that all backends share: row passes, and split, saved and output reductions."""
