"""The CPU backend of gradient boosting. `backend` is its entry point."""
