"""Benchmark suites: each is a grid of settings, methods and seeds."""
