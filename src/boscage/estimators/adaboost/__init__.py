"""AdaBoost classifiers and regressors over any base estimator."""
