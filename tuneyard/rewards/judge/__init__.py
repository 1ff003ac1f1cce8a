"""A model that grades replies by a rubric."""
