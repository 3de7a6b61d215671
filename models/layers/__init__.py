"""The partitioned layers. Between them, activations are [samples of this row, tokens, width of this column]."""
