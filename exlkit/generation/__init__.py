"""The one generation loop, and all that it owns: pages, scheduling, sampling, stops and timing."""
