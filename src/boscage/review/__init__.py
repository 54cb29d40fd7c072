"""The human review stage of a cascade: the case queue, the verdict log and the audit."""
