"""Reads a CSV, Parquet or xlsx file as people really save one."""
