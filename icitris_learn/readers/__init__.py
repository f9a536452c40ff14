"""Readers: tables, arrays, videos, images and Minari datasets as buffers."""
