"""The CART learner: full-depth trees, one per thread, for decision trees, forests and AdaBoost."""
