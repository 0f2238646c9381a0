"""A file for each backend of a matmul with a packed weight. `routing` has the table of them."""
