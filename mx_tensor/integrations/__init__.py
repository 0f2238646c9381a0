"""Glue for other libraries. `install` has the table of them, and `import mx_tensor` imports none."""
