"""Images to embeddings. Nothing here imports torch or Pillow until there is an image."""
