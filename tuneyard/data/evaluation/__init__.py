"""What task a dataset shows, and the questions that an evaluation makes of its rows."""
