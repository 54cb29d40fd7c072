"""The Boscage model file format, and converters for the models of other libraries."""
