"""HTML descriptions of a fitted model: the report page, which needs the [report] extra, and the notebook card."""
