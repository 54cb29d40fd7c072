"""Tree training: binning, split search and tree storage, shared by the `gbdt` and `cart` learners."""
