"""The tree ensemble model, its validation and its views."""
