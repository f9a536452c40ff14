"""Recording Gymnasium environments into buffers."""
