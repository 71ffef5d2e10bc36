"""One reader for each weight format. All of them give a `QuantizedWeight`."""
