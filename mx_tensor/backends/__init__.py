"""Where work runs: the hardware record, routing, and the custom ops that carry out a route."""
