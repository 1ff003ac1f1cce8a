"""The trainer: a plain program that turns a work folder's task into events, checkpoints and an adapter."""
