"""The ways in which models write tool calls: one class for each."""
