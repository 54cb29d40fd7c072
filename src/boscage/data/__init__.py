"""Input validation and encoding: a schema is inferred from X at fit and enforced at predict."""
