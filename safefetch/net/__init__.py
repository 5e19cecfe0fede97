"""All the I/O and none of the decisions."""
