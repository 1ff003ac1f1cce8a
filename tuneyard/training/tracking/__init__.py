"""Copies a job's metrics to W&B, SwanLab and MLflow."""
